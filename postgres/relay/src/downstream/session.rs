//! One client that has logged in, and the settings that it is shown.

use std::collections::BTreeMap;
use std::sync::Arc;

use syncrep::Lsn;
use syncrep::replslot::Lease;
use syncrep_postgres::RELAY_INSTANCE;
use tokio::sync::watch;

use super::handshake::Client;
use super::response::Refusal;
use super::scram;
use super::settings::Settings;
use super::wire::ServerWire;
use crate::relay::{RELAY_PARAMETER, REPORTED_SETTINGS, Relay, Timeline};

pub struct Session<'a> {
    pub wire: ServerWire,
    pub client: Client,
    pub relay: &'a Relay,
    pub settings: &'a Settings,
    pub temporary_slots: BTreeMap<String, Arc<Lease>>,
    /// How far its streams have taken it with no gap. The next timeline goes on from there.
    pub has_up_to: Lsn,
    /// Held from its first stream on, so that a relay that is stopping waits for this client.
    pub stopping: Option<watch::Receiver<bool>>,
}

impl<'a> Session<'a> {
    pub fn new(wire: ServerWire, client: Client, relay: &'a Relay, settings: &'a Settings) -> Self {
        Self {
            wire,
            client,
            relay,
            settings,
            temporary_slots: BTreeMap::new(),
            has_up_to: Lsn::ZERO,
            stopping: None,
        }
    }

    /// The name under which this client holds a slot's lease.
    pub fn holder(&self) -> String {
        format!("{} at {}", self.client.name, self.client.peer)
    }

    /// The settings that are reported at log-in.
    pub fn parameters(&self, timeline: Option<&Timeline>) -> BTreeMap<&'static str, String> {
        let upstream = &self.relay.upstream.lock().settings;
        let mirrored = REPORTED_SETTINGS.iter().filter_map(|&(name, default)| {
            Some((name, upstream.get(name).cloned().or(default.map(String::from))?))
        });
        let stored_version = timeline.map_or("0", |timeline| &timeline.wal.origin.server_version);
        let own = [
            ("application_name", &*self.client.name),
            ("client_encoding", "UTF8"),
            ("integer_datetimes", "on"),
            ("is_superuser", "off"),
            ("scram_iterations", &scram::ITERATIONS.to_string()),
            ("server_version", stored_version),
            ("session_authorization", &self.client.user),
            (RELAY_PARAMETER, env!("CARGO_PKG_VERSION")),
            (RELAY_INSTANCE, &self.relay.instance),
        ];
        own.into_iter().map(|(name, value)| (name, value.to_owned())).chain(mirrored).collect()
    }

    /// A setting's own spelling, and its value.
    pub fn setting(
        &self,
        name: &str,
        timeline: &Timeline,
    ) -> Result<(&'static str, String), Refusal> {
        let segment_size = match timeline.wal.origin.segment_bytes >> 20 {
            1024 => "1GB".into(),
            megabytes => format!("{megabytes}MB"),
        };
        let mut settings = self.relay.upstream.lock().settings.clone();
        settings.extend(self.parameters(Some(timeline)));
        settings
            .extend([("data_directory_mode", "0700".into()), ("wal_segment_size", segment_size)]);
        let setting = settings.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        setting.ok_or_else(|| {
            Refusal::new("42704", format!("unrecognized configuration parameter {name:?}"))
                .detail("A WAL relay has only the settings that replication clients need.")
        })
    }
}
