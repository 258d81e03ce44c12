//! Takes connections, and gives the node those that prove who they are.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::network::{Caller, Network};
use crate::cluster::driver::latest::LatestTasks;
use crate::cluster::driver::request::serve;
use crate::cluster::driver::shared::{Running, Shared};
use crate::cluster::driver::socket::Socket;
use crate::cluster::failover::codec::Version;
use crate::cluster::protocol::{Cause, Message, Refused};

const RELOAD_INTERVAL: Duration = Duration::from_secs(10);
/// After a failed accept, as when the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Ends when the node stops. The node has stopped only once its port is free again.
pub(super) async fn run(listener: TcpListener, network: Network, running: Option<Arc<Running>>) {
    let Some(running) = running else { return };
    let shared = &running.0;
    tokio::select! {
        _ = shared.wait_unless_stopped(|_| None::<()>) => {}
        () = accept_all(listener, &network, shared) => {}
        () = keep_reloading(&network), if network.has_tls() => {}
    }
}

async fn accept_all(listener: TcpListener, network: &Network, shared: &Arc<Shared>) {
    // Each holds at most one handshake message, which rustls limits to 64 KiB.
    let (mut handshakes, mut latest) = (JoinSet::new(), LatestTasks::default());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while handshakes.try_join_next().is_some() {}
        latest.add(handshakes.spawn(admit(stream, network.clone(), Arc::clone(shared))));
    }
}

async fn admit(stream: TcpStream, network: Network, shared: Arc<Shared>) {
    let Ok(Ok((caller, stream))) = timeout(shared.timeout, network.accept(stream)).await else {
        return;
    };
    let (socket, patience) = (Socket::boxed(stream), shared.timeout);
    match caller {
        Caller::Unknown => drop(tokio::spawn(serve(shared, None, socket))),
        Caller::Node(name) => drop(tokio::spawn(serve(shared, Some(name), socket))),
        Caller::Refused(reason) => {
            #[cfg(feature = "tracing")]
            tracing::warn!(why = ?reason, "a peer was refused");
            let mut refusal = Vec::new();
            Message::Refused(Refused { reason, cause: Cause::Other })
                .encode(Version::One, &mut refusal);
            socket.close_with(refusal.into(), patience).await;
        }
    }
}

async fn keep_reloading(network: &Network) {
    loop {
        sleep(RELOAD_INTERVAL).await;
        if let Err(_error) = network.reload_certificates().await {
            #[cfg(feature = "tracing")]
            tracing::warn!(error = %_error, "the certificates were not replaced");
        }
    }
}
