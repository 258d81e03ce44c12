//! Where each node is, and which addresses may be used.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use super::error::TransportError;
use super::tls::server_name;
use crate::cluster::failover::check_name;
use crate::text::excerpt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// Plain text, by default.
    Loopback,
    /// Plain text, since the host has asked for it.
    Anywhere,
    Tls,
}

impl Reach {
    /// Returns the address without any space around it. It looks nothing up, so a node can start while a
    /// peer's name does not resolve.
    pub(super) fn check(self, address: &str) -> Result<&str, String> {
        let address = address.trim();
        let is_host_name = |host: &str| {
            !host.is_empty()
                && host.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_".contains(&it))
        };
        let is_loopback = match (address.parse::<SocketAddr>(), address.rsplit_once(':')) {
            (Ok(socket), _) => is_loopback(socket.ip()),
            (_, Some((host, port))) if is_host_name(host) && port.parse::<u16>().is_ok() => {
                host.eq_ignore_ascii_case("localhost")
            }
            _ => return Err(format!("{:?} is not HOST:PORT", excerpt(address))),
        };
        if is_loopback || self != Self::Loopback {
            Ok(address)
        } else {
            Err(format!(
                "{address:?} is not on loopback, so it needs tls, or else insecure_plain_text"
            ))
        }
    }

    /// Even `localhost` can be made to resolve to another machine.
    pub(super) async fn resolve(self, address: &str) -> io::Result<Vec<SocketAddr>> {
        let found = tokio::net::lookup_host(address).await?;
        Ok(found.filter(|socket| self != Self::Loopback || is_loopback(socket.ip())).collect())
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

#[derive(Debug)]
pub(super) struct Addresses {
    pub(super) reach: Reach,
    /// By name in ASCII lower case.
    by_name: BTreeMap<String, String>,
}

impl Addresses {
    pub(super) fn new(given: Vec<(String, String)>, reach: Reach) -> Result<Self, TransportError> {
        let mut addresses = Self { reach, by_name: BTreeMap::new() };
        for (name, address) in given {
            if addresses.of(&name).is_ok() {
                return Err(TransportError::new("addresses", format!("{name:?} is there twice")));
            }
            addresses.set(&name, &address)?;
            let address = address.trim();
            // Port 0 is any free one.
            if !address.ends_with(":0")
                && addresses.by_name.values().filter(|it| *it == address).count() > 1
            {
                return Err(TransportError::new(
                    "addresses",
                    format!("two nodes have {address:?}"),
                ));
            }
        }
        Ok(addresses)
    }

    pub(super) fn set(&mut self, name: &str, address: &str) -> Result<(), TransportError> {
        let refused = |why: String| TransportError::new("addresses", why);
        check_name(name).map_err(|error| refused(error.to_string()))?;
        if self.reach == Reach::Tls {
            server_name(name).map_err(refused)?;
        }
        let address = self.reach.check(address).map_err(refused)?;
        self.by_name.insert(name.to_ascii_lowercase(), address.to_owned());
        Ok(())
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.by_name.remove(&name.to_ascii_lowercase());
    }

    pub(super) fn of(&self, name: &str) -> Result<String, String> {
        let address = self.by_name.get(&name.to_ascii_lowercase()).cloned();
        address.ok_or_else(|| format!("the transport has no address for {:?}", excerpt(name)))
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.by_name.keys().cloned().collect()
    }
}
