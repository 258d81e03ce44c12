//! Accepting connections.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tracing::warn;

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
