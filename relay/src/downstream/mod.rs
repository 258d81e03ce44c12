//! Serves standbys and `pg_receivewal` as a walsender would.

mod command;
mod handshake;
mod response;
mod session;
mod streaming;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{info, warn};

pub use self::handshake::Security;
use self::response::Refusal;
use self::session::Session;
use crate::relay::Relay;

/// Connections that have not logged in yet. More are closed at once.
const MOST_STRANGERS: usize = 64;
/// Connections that have, beyond one for each standby: room for `status` and slot commands.
const SPARE_SESSIONS: usize = 16;

pub struct Settings {
    pub security: Security,
    pub login_timeout: Duration,
    pub standby_timeout: Duration,
    pub max_standbys: usize,
    pub non_voting: Vec<String>,
}

impl Settings {
    /// Outside a stream there are no pings, so this is how a client that has vanished is noticed.
    async fn patiently<T>(&self, exchange: impl Future<Output = Result<T>>) -> Result<T> {
        match self.standby_timeout {
            Duration::ZERO => exchange.await,
            limit => {
                tokio::time::timeout(limit, exchange).await.context("the client went silent")?
            }
        }
    }
}

pub async fn serve(listener: TcpListener, relay: Arc<Relay>, settings: Settings) -> Result<()> {
    let strangers = Arc::new(Semaphore::new(MOST_STRANGERS));
    let sessions = Arc::new(Semaphore::new(settings.max_standbys + SPARE_SESSIONS));
    let settings = Arc::new(settings);
    loop {
        let (socket, peer) = accept(&listener).await;
        let Ok(stranger) = Arc::clone(&strangers).try_acquire_owned() else { continue };
        let (relay, settings, sessions) = (relay.clone(), settings.clone(), sessions.clone());
        tokio::spawn(async move {
            if let Err(error) =
                connection(socket, peer, stranger, &sessions, relay, &settings).await
            {
                // Through `Debug`, since it may quote whatever the client sent.
                info!(%peer, why = ?format!("{error:#}"), "connection ended");
            }
        });
    }
}

/// Running out of descriptors passes, and must not stop the standbys that are connected.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn connection(
    socket: TcpStream,
    peer: SocketAddr,
    stranger: OwnedSemaphorePermit,
    sessions: &Semaphore,
    relay: Arc<Relay>,
    settings: &Settings,
) -> Result<()> {
    socket.set_nodelay(true)?;
    let login = tokio::time::timeout(settings.login_timeout, settings.security.admit(socket, peer));
    let (mut wire, name) = login.await.context("it did not log in in time")??;
    let Ok(_session) = sessions.try_acquire() else {
        return Refusal::new("53300", "too many connections").end(&mut wire).await;
    };
    drop(stranger);
    Session { wire, name, peer, relay, settings, temporary_slots: Default::default() }.run().await
}
