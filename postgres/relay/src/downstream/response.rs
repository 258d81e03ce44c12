//! Rows and errors, as a walsender words them.

use std::fmt;

use anyhow::Result;
use bytes::{BufMut, BytesMut};
use futures_util::SinkExt;
use pgwire::messages::data::{DataRow, FieldDescription, RowDescription};
use pgwire::messages::response::{CommandComplete, ErrorResponse};
use syncrep::replslot::SlotError;

use super::wire::{Backend, ServerWire};

/// A command fails, and the client is told why.
#[derive(Debug)]
pub struct Refusal {
    sqlstate: &'static str,
    message: String,
    detail: Option<String>,
}

impl Refusal {
    pub fn new(sqlstate: &'static str, message: impl fmt::Display) -> Self {
        Self { sqlstate, message: format!("{message:#}"), detail: None }
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    pub fn response(&self, severity: &str) -> Backend {
        let fields =
            [(b'S', severity), (b'V', severity), (b'C', self.sqlstate), (b'M', &self.message)];
        let fields = fields.into_iter().chain(self.detail.as_deref().map(|text| (b'D', text)));
        Backend::ErrorResponse(ErrorResponse::new(
            fields.map(|(tag, text)| (tag, text.into())).collect(),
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
        match &error {
            SlotError::InvalidName(name) => {
                let fault =
                    if name.is_empty() { "is too short" } else { "contains invalid character" };
                Self::new("42602", format!("replication slot name {name:?} {fault}"))
                    .detail(error.to_string())
            }
            // `pg_receivewal --if-not-exists` looks for this one.
            SlotError::AlreadyExists(_) => Self::new("42710", error),
            SlotError::NotFound(_) => Self::new("42704", error),
            SlotError::InUse { slot, holder, .. } => {
                Self::new("55006", format!("replication slot {slot:?} is active for {holder:?}"))
            }
            _ => Self::new("55000", error),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}

impl std::error::Error for Refusal {}

#[derive(Clone, Copy)]
pub enum Type {
    Text,
    Int4,
    Int8,
}

/// Its name, type and value.
pub type Column<'a> = (&'a str, Type, Option<Vec<u8>>);

pub fn text(value: impl ToString) -> Option<Vec<u8>> {
    Some(value.to_string().into_bytes())
}

pub async fn row<const N: usize>(wire: &mut ServerWire, columns: [Column<'_>; N]) -> Result<()> {
    let (mut fields, mut data) = (Vec::new(), BytesMut::new());
    for (name, kind, value) in columns {
        let (oid, size) = match kind {
            Type::Text => (25, -1),
            Type::Int4 => (23, 4),
            Type::Int8 => (20, 8),
        };
        fields.push(FieldDescription::new(name.into(), 0, 0, oid, size, -1, 0));
        data.put_i32(value.as_ref().map_or(-1, |value| value.len() as i32));
        data.extend(value.into_iter().flatten());
    }
    wire.feed(Backend::RowDescription(RowDescription::new(fields))).await?;
    wire.feed(Backend::DataRow(DataRow::new(data, N as i16))).await
}

pub async fn complete(wire: &mut ServerWire, tag: &str) -> Result<()> {
    wire.feed(Backend::CommandComplete(CommandComplete::new(tag.into()))).await
}
