//! Answers one client's commands.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{SinkExt, StreamExt};
use pgwire::messages::response::{ReadyForQuery, TransactionStatus};
use pgwire::messages::startup::ParameterStatus;
use syncrep::replslot::{NewSlot, SlotError};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::cancel::Key;
use super::command::Command;
use super::response::Type::{Int4, Int8, Text};
use super::response::{Refusal, complete, row, text};
use super::session::Session;
use super::start::start_replication;
use super::wire::{self, Backend, Frontend};
use crate::relay::Timeline;
use crate::report::{JSON_SETTING, Report, TEXT_SETTING};
use crate::wal::history_file_name;

pub async fn serve(mut session: Session<'_>, key: &Key<'_>) -> Result<()> {
    let timeline = session.relay.timeline().await;
    for (name, value) in session.parameters(timeline.as_deref()) {
        session
            .wire
            .feed(Backend::ParameterStatus(ParameterStatus::new(name.into(), value)))
            .await?;
    }
    drop(timeline);
    session.wire.feed(Backend::BackendKeyData(key.message())).await?;

    let settings = session.settings;
    while let Some(query) = settings.patiently(session.next_query()).await? {
        let executed = tokio::select! {
            executed = session.execute(&query) => executed,
            () = key.cancelled() => Err(Refusal::new("57014", "canceling statement due to user request").into()),
        };
        if let Err(error) = executed {
            let refusal: Refusal = error.downcast()?;
            // Other relays and monitors ask for settings that we may not have, as a matter of
            // course.
            if !matches!(Command::parse(&query), Ok(Command::Show(_))) {
                warn!(name = ?session.client.name, why = ?refusal.to_string(), "command refused");
            }
            session.temporary_slots.clear();
            session.wire.feed(refusal.response("ERROR")).await?;
        }
    }
    Ok(())
}

impl Session<'_> {
    /// `None` once the client has left.
    async fn next_query(&mut self) -> Result<Option<String>> {
        self.wire.send(Backend::ReadyForQuery(ReadyForQuery::new(TransactionStatus::Idle))).await?;
        loop {
            match self.wire.next().await.transpose()? {
                Some(Frontend::Query(query)) => return Ok(Some(query.query)),
                // Ignore what the client had already sent when a stream failed.
                Some(Frontend::CopyData(_) | Frontend::CopyDone(_)) => {}
                Some(Frontend::Terminate(_)) | None => return Ok(None),
                Some(_) => {
                    let message =
                        "extended query protocol not supported in a replication connection";
                    return Refusal::new("08P01", message).end(&mut self.wire).await;
                }
            }
        }
    }

    /// After a [`Refusal`] the connection goes on.
    async fn execute(&mut self, query: &str) -> Result<()> {
        let tag = match (Command::parse(query)?, self.relay.timeline().await) {
            (Command::Show(setting), _) if [TEXT_SETTING, JSON_SETTING].contains(&&*setting) => {
                let report = Report::of(self.relay, Duration::from_secs(1)).await;
                let value =
                    if setting == TEXT_SETTING { text(report) } else { Some(report.json()?) };
                row(&mut self.wire, [(&setting, Text, value)]).await?;
                "SHOW"
            }
            (Command::ReadmitStandby(name), _) => self.readmit(&name).await?,
            (_, None) => {
                let refusal = Refusal::new("57P03", "the database system is starting up");
                bail!(refusal.detail("The relay has not reached its upstream yet."))
            }
            (Command::IdentifySystem, Some(timeline)) => self.identify_system(&timeline).await?,
            (Command::Show(setting), Some(timeline)) => {
                let (name, value) = self.setting(&setting, &timeline)?;
                row(&mut self.wire, [(name, Text, text(value))]).await?;
                "SHOW"
            }
            (Command::TimelineHistory(number), Some(_)) => self.timeline_history(number).await?,
            (Command::CreateSlot { name, temporary }, Some(timeline)) => {
                self.create_slot(name, temporary, &timeline).await?
            }
            (Command::ReadSlot(name), Some(timeline)) => self.read_slot(&name, &timeline).await?,
            (Command::DropSlot { name, waits }, Some(timeline)) => {
                self.drop_slot(&name, waits, &timeline).await?
            }
            (Command::Start { slot, from, timeline: number }, Some(timeline)) => {
                let lease = slot.map(|name| match self.temporary_slots.get(&name) {
                    Some(lease) => Ok(Arc::clone(lease)),
                    None => timeline.slots.acquire(&name, &self.holder()).map(Arc::new),
                });
                let lease = lease.transpose().map_err(Refusal::from)?;
                let number = number.unwrap_or(timeline.wal.origin.timeline);
                start_replication(self, timeline, lease, from, number).await?;
                "START_REPLICATION"
            }
        };
        complete(&mut self.wire, tag).await
    }

    async fn identify_system(&mut self, timeline: &Timeline) -> Result<&'static str> {
        let origin = &timeline.wal.origin;
        let timeline_type = if origin.server_version.starts_with("15") { Int4 } else { Int8 };
        let columns = [
            ("systemid", Text, text(&origin.system)),
            ("timeline", timeline_type, text(origin.timeline)),
            ("xlogpos", Text, text(timeline.rep.wal_end())),
            ("dbname", Text, self.client.database.as_ref().and_then(text)),
        ];
        row(&mut self.wire, columns).await.map(|()| "IDENTIFY_SYSTEM")
    }

    async fn timeline_history(&mut self, number: u32) -> Result<&'static str> {
        let name = history_file_name(number);
        let content = std::fs::read(self.relay.storage.directory.join(&name)).map_err(|error| {
            let (sqlstate, why) = match error.kind() {
                ErrorKind::NotFound => ("58P01", "No such file or directory".into()),
                _ => ("58030", error.to_string()),
            };
            Refusal::new(sqlstate, format!("could not open file \"pg_wal/{name}\": {why}"))
        })?;
        let columns = [("filename", Text, text(name)), ("content", Text, Some(content))];
        row(&mut self.wire, columns).await.map(|()| "TIMELINE_HISTORY")
    }

    async fn create_slot(
        &mut self,
        name: String,
        temporary: bool,
        timeline: &Timeline,
    ) -> Result<&'static str> {
        let others = timeline.slots.list().iter().filter(|slot| slot.name() != name).count();
        if others >= self.settings.max_standbys {
            let refusal = Refusal::new("53400", "all replication slots are in use");
            bail!(refusal.detail("There are as many as --max-standbys allows."));
        }
        // Start at the confirmed position, not at the end of WAL: an archiver must get the commits
        // that are still waiting.
        let slot = NewSlot::physical(&name, timeline.confirmed()).temporary(temporary);
        let (slots, holder) = (timeline.slots.clone(), self.holder());
        let lease =
            spawn_blocking(move || slots.create(slot, &holder)).await?.map_err(Refusal::from)?;
        let columns = [
            ("slot_name", Text, text(&name)),
            ("consistent_point", Text, text("0/0")),
            ("snapshot_name", Text, None),
            ("output_plugin", Text, None),
        ];
        self.temporary_slots.extend(temporary.then_some((name, Arc::new(lease))));
        row(&mut self.wire, columns).await.map(|()| "CREATE_REPLICATION_SLOT")
    }

    async fn read_slot(&mut self, name: &str, timeline: &Timeline) -> Result<&'static str> {
        let slot = timeline.slots.list().into_iter().find(|slot| slot.name() == name);
        let restart = slot.as_ref().filter(|slot| !slot.is_lost()).map(|slot| slot.restart());
        let columns = [
            ("slot_type", Text, slot.and(text("physical"))),
            ("restart_lsn", Text, restart.and_then(text)),
            ("restart_tli", Int8, restart.and_then(|lsn| text(timeline.wal.timeline_at(lsn)))),
        ];
        row(&mut self.wire, columns).await.map(|()| "READ_REPLICATION_SLOT")
    }

    async fn drop_slot(
        &mut self,
        name: &str,
        waits: bool,
        timeline: &Timeline,
    ) -> Result<&'static str> {
        while self.temporary_slots.remove(name).is_none() {
            match timeline.slots.acquire(name, &self.holder()) {
                Err(SlotError::InUse { .. }) if waits => tokio::select! {
                    () = tokio::time::sleep(Duration::from_millis(20)) => {}
                    _ = wire::receive(&mut self.wire) => bail!("it did not wait for the slot"),
                },
                lease => {
                    spawn_blocking(move || lease?.remove()).await?.map_err(Refusal::from)?;
                    break;
                }
            }
        }
        Ok("DROP_REPLICATION_SLOT")
    }

    async fn readmit(&mut self, name: &str) -> Result<&'static str> {
        let refused = Arc::clone(&self.relay.refused);
        if !refused.remove(name) {
            bail!(Refusal::new("42704", format!("no standby called {name:?} is refused")));
        }
        info!(?name, by = ?self.holder(), "standby readmitted");
        spawn_blocking(move || refused.sync())
            .await?
            .map_err(|error| Refusal::new("58030", error))?;
        let columns = [("result", Text, text(format!("{name:?} may connect again")))];
        row(&mut self.wire, columns).await.map(|()| "READMIT_STANDBY")
    }
}
