//! Connects the nodes of a cluster over TCP, with mutual TLS.

mod addresses;
mod error;
mod listener;
mod network;
mod tls;

use std::path::PathBuf;

use tokio::net::TcpListener;

use self::addresses::{Addresses, Reach};
pub use self::error::TransportError;
pub use self::network::Network;
use self::tls::{Tls, TlsFiles};
use super::node::Node;
use crate::cluster::failover::Store;
use crate::cluster::log::Log;

/// How a node reaches its peers. [Starting](Self::start) the transport also runs the node, with automatic
/// failover.
///
/// With [`tls`](Self::tls), each peer proves the name that it votes under. Without TLS, the node listens
/// and dials only on loopback, where any local user can then act as any node.
///
/// ```no_run
/// # use syncrep::{driver::*, failover::FileStore};
/// # async fn run(node: Node<FileLog, FileStore>) -> Result<(), TransportError> {
/// Transport::new([("a", "a.example:7000"), ("b", "b.example:7000"), ("c", "c.example:7000")])
///     .tls("ca.pem", "a.pem", "a.key")
///     .start(&node)
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Transport {
    addresses: Vec<(String, String)>,
    listen_on: Option<String>,
    tls: Option<TlsFiles>,
    is_insecure: bool,
}

impl Transport {
    /// Takes the name and the `HOST:PORT` of every node, including this one. A host name is looked up each
    /// time that it is dialled.
    pub fn new(
        addresses: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let addresses = addresses.into_iter().map(|(name, address)| (name.into(), address.into()));
        Self { addresses: addresses.collect(), listen_on: None, tls: None, is_insecure: false }
    }

    /// Where to listen, if not on this node's own address: `0.0.0.0:7000` behind NAT, say.
    pub fn listen_on(mut self, address: impl Into<String>) -> Self {
        self.listen_on = Some(address.into());
        self
    }

    /// Uses TLS 1.3, with these PEM files: the authorities that sign the nodes' certificates, this node's
    /// certificate with any intermediates, and its key.
    ///
    /// A certificate must have its node's name as a DNS name, and no other node's, and must allow both
    /// server and client authentication. A peer is accepted only if this transport has an address for it.
    ///
    /// The files are read again every ten seconds. If they are invalid, the last valid set stays in use. A
    /// reload does not affect open connections.
    ///
    /// The cryptography is `ring`'s, unless the process has installed another default provider for rustls.
    pub fn tls(
        mut self,
        authorities: impl Into<PathBuf>,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        let (authorities, certificate, key) = (authorities.into(), certificate.into(), key.into());
        self.tls = Some(TlsFiles { authorities, certificate, key });
        self
    }

    /// Allows plain text on any address. **Whoever can connect can then read the log, vote under any name
    /// and depose the primary.**
    pub fn insecure_plain_text(mut self) -> Self {
        self.is_insecure = true;
        self
    }

    /// Listens for peers and [runs](Node::run) the node, in background tasks that end when the node stops.
    /// Dropping the returned handle does not stop them.
    ///
    /// An incoming connection must identify itself within the node's [timeout](super::Config::timeout). If
    /// more than 256 are still unidentified, the oldest is closed.
    ///
    /// # Errors
    ///
    /// If a setting is refused, which the error names, or the address cannot be listened on.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing has been started.
    pub async fn start<L: Log, S: Store + 'static>(
        self,
        node: &Node<L, S>,
    ) -> Result<Network, TransportError> {
        let reach = match (&self.tls, self.is_insecure) {
            (Some(_), true) => {
                return Err(TransportError::new("insecure_plain_text", "it cannot go with tls"));
            }
            (Some(_), false) => Reach::Tls,
            (None, true) => Reach::Anywhere,
            (None, false) => Reach::Loopback,
        };
        let (name, addresses) =
            (node.state().name().to_owned(), Addresses::new(self.addresses, reach)?);
        let own = addresses.of(&name).map_err(|why| TransportError::new("addresses", why))?;
        let tls = match self.tls {
            Some(files) => Some(Tls::load(files, &name, addresses.names()).await?),
            None => None,
        };

        let (setting, address) = self.listen_on.map_or(("addresses", own), |it| ("listen_on", it));
        let address = reach.check(&address).map_err(|why| TransportError::new(setting, why))?;
        let listen = async {
            let listener = TcpListener::bind(&*reach.resolve(address).await?).await?;
            listener.local_addr().map(|bound| (listener, bound))
        };
        let (listener, bound) = listen.await.map_err(|error| {
            TransportError::new(setting, format!("{address:?} cannot be listened on: {error}"))
        })?;

        let network = Network::new(addresses, tls, bound);
        let dialler = network.clone();
        tokio::spawn(node.run(move |peer| dialler.dial(&peer)));
        tokio::spawn(listener::run(listener, network.clone(), node.running()));
        Ok(network)
    }
}
