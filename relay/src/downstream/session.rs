//! Answers one client's commands.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::{SinkExt, StreamExt};
use pgwire::messages::response::{ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::ParameterStatus;
use syncrep::replslot::{Lease, NewSlot};
use tokio::task::spawn_blocking;

use super::Settings;
use super::command::Command;
use super::response::{Refusal, complete, row, text};
use crate::relay::Relay;
use crate::report::{self, Report};
use crate::wal::history;
use crate::wire::{Backend, Frontend, ServerWire};

pub struct Session<'a> {
    pub wire: ServerWire,
    pub name: String,
    pub peer: SocketAddr,
    pub relay: Arc<Relay>,
    pub settings: &'a Settings,
    pub temporary_slots: BTreeMap<String, Arc<Lease>>,
}

impl Session<'_> {
    pub async fn run(mut self) -> Result<()> {
        let version = &*self.relay.wal.origin.server_version;
        let parameters =
            [("server_version", version), ("integer_datetimes", "on"), ("client_encoding", "UTF8")];
        for (name, value) in parameters {
            self.wire
                .feed(Backend::ParameterStatus(ParameterStatus::new(name.into(), value.into())))
                .await?;
        }
        loop {
            let Some(query) = self.settings.patiently(self.next_query()).await? else {
                return Ok(());
            };
            if let Err(error) = self.execute(&query).await {
                let refusal: Refusal = error.downcast()?;
                tracing::warn!(name = ?self.name, why = ?refusal.to_string(), "command refused");
                self.wire.feed(refusal.response("ERROR")).await?;
            }
        }
    }

    /// `None` once the client has left.
    async fn next_query(&mut self) -> Result<Option<String>> {
        self.wire.send(Backend::ReadyForQuery(ReadyForQuery::new(TransactionStatus::Idle))).await?;
        loop {
            match self.wire.next().await.transpose()? {
                Some(Frontend::Query(query)) => return Ok(Some(query.query)),
                // What was in flight when a stream failed.
                Some(Frontend::CopyData(_) | Frontend::CopyDone(_)) => {}
                Some(Frontend::Terminate(_)) | None => return Ok(None),
                Some(_) => {
                    return Refusal::new("08P01", "expected a simple query")
                        .end(&mut self.wire)
                        .await;
                }
            }
        }
    }

    /// After a [`Refusal`] the connection goes on.
    async fn execute(&mut self, query: &str) -> Result<()> {
        let Some(command) = Command::parse(query) else {
            bail!(Refusal::new("42601", "a WAL relay does not know this command"));
        };
        let relay = Arc::clone(&self.relay);
        let origin = &relay.wal.origin;
        let tag = match command {
            Command::IdentifySystem => {
                let (system, timeline, end) =
                    (text(&origin.system), text(origin.timeline), text(relay.rep.wal_end()));
                let columns = [
                    ("systemid", system),
                    ("timeline", timeline),
                    ("xlogpos", end),
                    ("dbname", None),
                ];
                row(&mut self.wire, columns).await?;
                "IDENTIFY_SYSTEM"
            }
            Command::Show(setting) => {
                let value = match setting.as_str() {
                    "data_directory_mode" => text("0700"),
                    "wal_segment_size" => text(format!("{}MB", origin.segment_bytes >> 20)),
                    "server_version" => text(&origin.server_version),
                    report::TEXT_SETTING => text(Report::of(&relay)),
                    report::JSON_SETTING => Some(serde_json::to_vec(&Report::of(&relay))?),
                    _ => bail!(Refusal::new(
                        "42704",
                        format!("a WAL relay has no setting {setting:?}")
                    )),
                };
                row(&mut self.wire, [(&*setting, value)]).await?;
                "SHOW"
            }
            Command::TimelineHistory(timeline) => {
                let content =
                    relay.wal.history(timeline).map_err(|error| Refusal::new("58P01", error))?;
                let columns =
                    [("filename", text(history::file_name(timeline))), ("content", Some(content))];
                row(&mut self.wire, columns).await?;
                "TIMELINE_HISTORY"
            }
            Command::CreateSlot { name, temporary } => {
                let others = relay.slots.list().iter().filter(|slot| slot.name() != name).count();
                if others >= self.settings.max_standbys {
                    bail!(Refusal::new(
                        "53400",
                        "there are as many slots as --max-standbys allows"
                    ));
                }
                // Not at the end of WAL: an archiver must get the commits that are still waiting.
                let slot = NewSlot::physical(&name, relay.confirmed()).temporary(temporary);
                let (slots, holder) = (relay.slots.clone(), self.holder());
                let lease = spawn_blocking(move || slots.create(slot, &holder))
                    .await?
                    .map_err(Refusal::from)?;
                let (slot, point) = (("slot_name", text(&name)), ("consistent_point", text("0/0")));
                self.temporary_slots.extend(temporary.then_some((name, Arc::new(lease))));
                row(
                    &mut self.wire,
                    [slot, point, ("snapshot_name", None), ("output_plugin", None)],
                )
                .await?;
                "CREATE_REPLICATION_SLOT"
            }
            Command::ReadSlot(name) => {
                let slot = relay.slots.list().into_iter().find(|slot| slot.name() == name);
                let values = slot
                    .map(|slot| [text("physical"), text(slot.restart()), text(origin.timeline)]);
                let [kind, restart, timeline] = values.unwrap_or_default();
                row(
                    &mut self.wire,
                    [("slot_type", kind), ("restart_lsn", restart), ("restart_tli", timeline)],
                )
                .await?;
                "READ_REPLICATION_SLOT"
            }
            Command::DropSlot(name) => {
                if self.temporary_slots.remove(&name).is_none() {
                    let lease =
                        relay.slots.acquire(&name, &self.holder()).map_err(Refusal::from)?;
                    spawn_blocking(move || lease.remove()).await?.map_err(Refusal::from)?;
                }
                "DROP_REPLICATION_SLOT"
            }
            Command::Start { slot, from, timeline } => {
                let lease = slot.map(|name| self.lease(&name)).transpose()?;
                self.start_replication(lease, from, timeline.unwrap_or(origin.timeline)).await?;
                "START_REPLICATION"
            }
        };
        complete(&mut self.wire, tag).await
    }

    fn holder(&self) -> String {
        format!("{} at {}", self.name, self.peer)
    }

    fn lease(&self, slot: &str) -> Result<Arc<Lease>, Refusal> {
        match self.temporary_slots.get(slot) {
            Some(lease) => Ok(Arc::clone(lease)),
            None => Ok(Arc::new(self.relay.slots.acquire(slot, &self.holder())?)),
        }
    }
}
