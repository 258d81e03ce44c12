//! Rows and errors, as a walsender words them.

use std::fmt;

use anyhow::Result;
use bytes::{BufMut, BytesMut};
use futures_util::SinkExt;
use pgwire::messages::data::{DataRow, FieldDescription, RowDescription};
use pgwire::messages::response::{CommandComplete, ErrorResponse};
use syncrep::replslot::SlotError;

use crate::wire::{Backend, ServerWire};

/// A command fails, and the client is told why.
#[derive(Debug)]
pub struct Refusal {
    sqlstate: &'static str,
    message: String,
}

impl Refusal {
    pub fn new(sqlstate: &'static str, message: impl fmt::Display) -> Self {
        Self { sqlstate, message: format!("{message:#}") }
    }

    pub fn response(&self, severity: &str) -> Backend {
        let fields =
            [(b'S', severity), (b'V', severity), (b'C', self.sqlstate), (b'M', &self.message)];
        Backend::ErrorResponse(ErrorResponse::new(
            fields.map(|(tag, text)| (tag, text.into())).into(),
        ))
    }

    /// Tells the client, and fails the connection.
    pub async fn end<T>(self, wire: &mut ServerWire) -> Result<T> {
        wire.send(self.response("FATAL")).await?;
        Err(self.into())
    }
}

impl From<SlotError> for Refusal {
    fn from(error: SlotError) -> Self {
        let sqlstate = match error {
            SlotError::InvalidName(_) => "42602",
            // `pg_receivewal --if-not-exists` looks for this one.
            SlotError::AlreadyExists(_) => "42710",
            SlotError::NotFound(_) => "42704",
            SlotError::InUse { .. } => "55006",
            _ => "55000",
        };
        Self::new(sqlstate, error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

pub fn text(value: impl ToString) -> Option<Vec<u8>> {
    Some(value.to_string().into_bytes())
}

/// One row, all of it typed as text: replication clients look at no types.
pub async fn row<const N: usize>(
    wire: &mut ServerWire,
    columns: [(&str, Option<Vec<u8>>); N],
) -> Result<()> {
    const TEXT: u32 = 25;
    let (mut fields, mut data) = (Vec::new(), BytesMut::new());
    for (name, value) in columns {
        fields.push(FieldDescription::new(name.into(), 0, 0, TEXT, -1, -1, 0));
        data.put_i32(value.as_ref().map_or(-1, |value| value.len() as i32));
        data.extend(value.into_iter().flatten());
    }
    wire.feed(Backend::RowDescription(RowDescription::new(fields))).await?;
    wire.feed(Backend::DataRow(DataRow::new(data, N as i16))).await
}

pub async fn complete(wire: &mut ServerWire, tag: &str) -> Result<()> {
    wire.feed(Backend::CommandComplete(CommandComplete::new(tag.into()))).await
}
