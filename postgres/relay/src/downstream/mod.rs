//! Serves standbys and `pg_receivewal` as a walsender would.

mod cancel;
mod command;
mod commands;
mod handshake;
mod response;
mod scram;
mod session;
mod settings;
mod start;
mod streaming;
mod tls;
mod wire;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::info;

use self::cancel::Keys;
use self::handshake::Admitted;
pub use self::handshake::Security;
use self::response::Refusal;
use self::session::Session;
pub use self::settings::Settings;
use crate::listener::accept;
use crate::relay::Relay;

/// Connections that have not logged in yet. More are closed at once.
const MOST_STRANGERS: usize = 64;
/// How many more connections than standbys may be logged in, for `status` and slot commands.
const SPARE_SESSIONS: usize = 16;

struct Server {
    relay: Arc<Relay>,
    settings: Arc<Settings>,
    sessions: Semaphore,
    keys: Keys,
}

pub async fn serve(
    listener: TcpListener,
    relay: &Arc<Relay>,
    settings: &Arc<Settings>,
) -> Infallible {
    let strangers = Arc::new(Semaphore::new(MOST_STRANGERS));
    let server = Arc::new(Server {
        relay: Arc::clone(relay),
        settings: Arc::clone(settings),
        sessions: Semaphore::new(settings.max_standbys + SPARE_SESSIONS),
        keys: Keys::default(),
    });
    loop {
        let (socket, peer) = accept(&listener).await;
        let Ok(stranger) = Arc::clone(&strangers).try_acquire_owned() else { continue };
        let server = Arc::clone(&server);
        tokio::spawn(async move {
            if let Err(error) = server.connection(socket, peer, stranger).await {
                // Log it through `Debug`, since it may quote whatever the client sent.
                info!(%peer, why = ?format!("{error:#}"), "connection ended");
            }
        });
    }
}

impl Server {
    async fn connection(
        &self,
        socket: TcpStream,
        peer: SocketAddr,
        stranger: OwnedSemaphorePermit,
    ) -> Result<()> {
        socket.set_nodelay(true)?;
        let security = Arc::clone(&self.settings.security.lock());
        let login = tokio::time::timeout(self.settings.login_timeout, security.admit(socket, peer));
        let (mut wire, client) = match login.await.context("it did not log in in time")?? {
            Admitted::Client(wire, client) => (*wire, client),
            Admitted::CancelRequest(request) => {
                self.keys.cancel(&request);
                return Ok(());
            }
        };
        let Ok(_session) = self.sessions.try_acquire() else {
            return Refusal::new("53300", "too many connections").end(&mut wire).await;
        };
        drop(stranger);
        let session = Session::new(wire, client, &self.relay, &self.settings);
        commands::serve(session, &self.keys.issue()?).await
    }
}
