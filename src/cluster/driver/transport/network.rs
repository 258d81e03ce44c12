//! A transport that has been started: both ends of making a connection.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::addresses::Addresses;
use super::error::TransportError;
use super::tls::{Tls, explain, owner, server_name};
use crate::cluster::driver::socket::Stream;

pub(super) type Connection = Pin<Box<dyn Stream>>;

/// A running [`Transport`](super::Transport). A cheap handle, which need not be kept.
#[derive(Clone, Debug)]
pub struct Network(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    addresses: Mutex<Addresses>,
    tls: Option<Tls>,
    local_addr: SocketAddr,
}

/// Who has connected.
pub(super) enum Caller {
    /// Over plain text, nobody proves anything.
    Unknown,
    Node(String),
    /// It has a certificate from one of our authorities, which is refused for this reason.
    Refused(String),
}

impl Network {
    pub(super) fn new(addresses: Addresses, tls: Option<Tls>, local_addr: SocketAddr) -> Self {
        Self(Arc::new(Inner { addresses: Mutex::new(addresses), tls, local_addr }))
    }

    /// The address that the transport listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// Sets or changes a node's address. Before [adding](crate::driver::Leader::add_node) a node, call this
    /// on every existing node, since any of them may become the primary.
    ///
    /// # Errors
    ///
    /// If [`Transport::start`](super::Transport::start) would refuse that name or that address.
    pub fn set_address(&self, node: &str, address: &str) -> Result<(), TransportError> {
        self.0.addresses.lock().set(node, address)
    }

    /// Forgets a node that has been removed. With TLS, its certificate then opens no new connection.
    pub fn remove_address(&self, node: &str) {
        self.0.addresses.lock().remove(node);
    }

    /// Reads the [TLS files](super::Transport::tls) now, to find out whether they are valid.
    ///
    /// # Errors
    ///
    /// If the files are invalid, or the transport has no TLS. The last valid set stays in use.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn reload_certificates(&self) -> Result<(), TransportError> {
        let tls =
            self.0.tls.as_ref().ok_or_else(|| TransportError::new("tls", "it is not in use"))?;
        tls.reload(self.names()).await
    }

    /// Connects to a node. Use this as the `dial` of a manual
    /// [`take_over`](crate::driver::Node::take_over).
    ///
    /// # Errors
    ///
    /// If the node has no address or cannot be reached, or its certificate is refused.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection.
    pub fn dial(
        &self,
        node: &str,
    ) -> impl Future<Output = io::Result<impl AsyncRead + AsyncWrite + Send + use<>>> + Send + use<>
    {
        self.clone().connect(node.to_owned())
    }

    async fn connect(self, node: String) -> io::Result<Connection> {
        let (address, reach) = {
            let addresses = self.0.addresses.lock();
            (addresses.of(&node).map_err(io::Error::other)?, addresses.reach)
        };
        let connect = async {
            let stream = TcpStream::connect(&*reach.resolve(&address).await?).await?;
            stream.set_nodelay(true)?;
            let Some(tls) = &self.0.tls else { return Ok(Box::pin(stream) as Connection) };
            let name = server_name(&node).map_err(io::Error::other)?;
            let stream = tls.connector().connect(name, stream).await?;
            owner(stream.get_ref().1.peer_certificates(), &self.names())
                .map_err(io::Error::other)?;
            Ok(Box::pin(stream) as Connection)
        };
        connect.await.map_err(|error: io::Error| {
            let of_tls = error.get_ref().and_then(|inner| inner.downcast_ref());
            let why = of_tls.map_or_else(|| error.to_string(), explain);
            io::Error::new(error.kind(), format!("{address}: {why}"))
        })
    }

    pub(super) async fn accept(self, stream: TcpStream) -> io::Result<(Caller, Connection)> {
        stream.set_nodelay(true)?;
        let Some(tls) = &self.0.tls else { return Ok((Caller::Unknown, Box::pin(stream))) };
        let stream = tls.acceptor().accept(stream).await?;
        let owner = owner(stream.get_ref().1.peer_certificates(), &self.names());
        Ok((owner.map_or_else(Caller::Refused, Caller::Node), Box::pin(stream)))
    }

    pub(super) fn has_tls(&self) -> bool {
        self.0.tls.is_some()
    }

    fn names(&self) -> Vec<String> {
        self.0.addresses.lock().names()
    }
}
