//! The transport, on loopback with certificates that the tests make. No other address is ever dialled.

use std::fs;
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use syncrep::driver::{Config, Network, Node, Transport};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::*;

const ANY_PORT: &str = "127.0.0.1:0";
const NAMES: [&str; 3] = ["a", "b", "c"];

type TestNode = Node<Disk, MemoryStore>;

struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

impl Authority {
    fn new() -> Self {
        let (mut params, directory) = (CertificateParams::default(), tempfile::tempdir().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(directory.path().join("ca.pem"), issuer.pem()).unwrap();
        Self { issuer, directory }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.directory.path().join(file)
    }

    fn issue_into(&self, directory: &Path, file: &str, params: CertificateParams) {
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        fs::write(directory.join(format!("{file}.pem")), certificate.pem()).unwrap();
        fs::write(directory.join(format!("{file}.key")), key.serialize_pem()).unwrap();
    }

    /// `transport` with a new certificate, in files that are called `file`.
    fn secure(&self, transport: Transport, file: &str, params: CertificateParams) -> Transport {
        self.issue_into(self.directory.path(), file, params);
        transport.tls(
            self.path("ca.pem"),
            self.path(&format!("{file}.pem")),
            self.path(&format!("{file}.key")),
        )
    }
}

fn naming(names: &[&str]) -> CertificateParams {
    CertificateParams::new(Vec::from_iter(names.iter().map(|&name| name.to_owned()))).unwrap()
}

fn transport(names: &[&str]) -> Transport {
    Transport::new(names.iter().map(|&name| (name, ANY_PORT)))
}

async fn open(name: &str, store: &MemoryStore) -> TestNode {
    Node::open(name, Disk::default(), store.clone(), Config::default()).await.unwrap()
}

fn introduce(nodes: &[(TestNode, Network)]) {
    for ((_, network), (peer, its)) in
        nodes.iter().flat_map(|one| nodes.iter().map(move |other| (one, other)))
    {
        network.set_address(peer.state().name(), &its.local_addr().to_string()).unwrap();
    }
}

async fn start(
    store: &MemoryStore,
    secure: impl Fn(&str) -> Transport,
) -> Vec<(TestNode, Network)> {
    let mut nodes = Vec::new();
    for name in NAMES {
        let node = open(name, store).await;
        nodes.push((node.clone(), secure(name).start(&node).await.unwrap()));
    }
    introduce(&nodes);
    nodes
}

async fn start_with_tls(store: &MemoryStore, authority: &Authority) -> Vec<(TestNode, Network)> {
    start(store, |name| authority.secure(transport(&NAMES), name, naming(&[name]))).await
}

/// Polls the node's status until `holds`.
async fn until(node: &TestNode, holds: impl Fn(&str) -> bool) {
    while !holds(&node.status().await.unwrap().to_string()) {
        sleep(MOMENT / 50).await;
    }
}

/// Commits a record once the cluster is whole, and returns the index of its primary.
async fn commit(nodes: &[(TestNode, Network)]) -> usize {
    until(&nodes[0].0, |status| status.contains("survivable losses: 1")).await;
    let primary = nodes.iter().position(|(node, _)| node.leader().is_some()).unwrap();
    nodes[primary].0.leader().unwrap().commit(b"x").await.unwrap();
    primary
}

#[tokio::test]
async fn a_cluster_runs_itself_with_and_without_tls() {
    let (authority, stores) = (Authority::new(), [new_store(ALL), new_store(ALL)]);
    for mut nodes in [
        start_with_tls(&stores[0], &authority).await,
        start(&stores[1], |_| transport(&NAMES)).await,
    ] {
        let (lost, network) = nodes.remove(commit(&nodes).await);
        // Its port is about to be free for anybody.
        nodes.iter().for_each(|(_, network)| network.remove_address(lost.state().name()));
        lost.shut_down().await;
        tokio::net::TcpListener::bind(network.local_addr()).await.unwrap();
        assert_eq!(nodes[0].0.read_barrier().await.unwrap().get(), 1);
    }
}

#[tokio::test]
async fn a_member_cannot_vote_under_the_name_of_another() {
    let (authority, store) = (Authority::new(), new_store(ALL));
    let nodes = start_with_tls(&store, &authority).await;
    commit(&nodes).await;
    // The host of b dials with its own certificate, for a node that calls itself c.
    let (impostor, b) = (open("c", &store).await, nodes[1].1.clone());
    let why = impostor.check_take_over(move |peer| b.dial(&peer)).await.unwrap_err().to_string();
    assert!(why.contains(r#"the peer is \"b\", but calls itself \"c\""#), "{why}");
}

#[tokio::test]
async fn a_certificate_opens_nothing_unless_it_is_ours_and_for_one_known_node() {
    let (authority, other_authority, store) = (Authority::new(), Authority::new(), new_store(ALL));
    let nodes = start_with_tls(&store, &authority).await;
    let primary = NAMES[commit(&nodes).await];
    fs::write(
        other_authority.path("ca.pem"),
        authority.issuer.pem() + &other_authority.issuer.pem(),
    )
    .unwrap();
    // The stranger knows only the primary, so its own start-up has nothing against these.
    let others = Vec::from_iter(NAMES.into_iter().filter(|&name| name != primary));
    for (issuer, names, cause) in [
        (&authority, vec!["web"], "for no node that the transport has an address for"),
        (&authority, others.clone(), "the certificate is for both"),
        (&other_authority, vec![others[0]], "received fatal alert"),
    ] {
        let stranger = open(names[0], &store).await;
        let transport = issuer.secure(transport(&[names[0]]), "stranger", naming(&names));
        let network = transport.start(&stranger).await.unwrap();
        let address =
            nodes.iter().find(|(node, _)| node.leader().is_some()).unwrap().1.local_addr();
        network.set_address(primary, &address.to_string()).unwrap();
        until(&stranger, |status| status.contains(cause)).await;
        assert!(stranger.log().content().bytes.is_empty());
    }
}

#[tokio::test]
async fn a_node_that_answers_at_the_address_of_another_is_refused() {
    let (authority, store) = (Authority::new(), new_store(ALL));
    let nodes = start_with_tls(&store, &authority).await;
    nodes[0].1.set_address("b", &nodes[2].1.local_addr().to_string()).unwrap();
    let why = nodes[0].1.dial("b").await.map(drop).unwrap_err().to_string();
    assert!(why.contains("not valid for name \"b\""), "{why}");
}

#[tokio::test]
async fn certificates_and_their_authority_are_replaced_with_no_restart() {
    let (old, new, store) = (Authority::new(), Authority::new(), new_store(ALL));
    let nodes = start_with_tls(&store, &old).await;
    let primary = commit(&nodes).await;
    let key = fs::read(old.path("a.key")).unwrap();
    fs::copy(old.path("b.key"), old.path("a.key")).unwrap();
    assert!(nodes[0].1.reload_certificates().await.unwrap_err().to_string().contains("a.key"));
    nodes[0].1.dial("b").await.map(drop).unwrap();
    fs::write(old.path("a.key"), key).unwrap();

    // As Windows would save it.
    fs::write(old.path("ca.pem"), format!("\u{feff}{}", new.issuer.pem().replace('\n', "\r\n")))
        .unwrap();
    NAMES.iter().for_each(|name| new.issue_into(old.directory.path(), name, naming(&[name])));
    nodes[0].1.reload_certificates().await.unwrap();
    // The others find the new files by themselves.
    for (from, to) in [(0, "b"), (0, "c")] {
        while nodes[from].1.dial(to).await.is_err() {
            sleep(MOMENT / 10).await;
        }
    }
    nodes[primary].0.hand_over(NAMES[(primary + 1) % 3]).await.unwrap();
}

#[tokio::test]
async fn connections_that_prove_nothing_are_few_and_keep_nobody_out() {
    let (authority, store) = (Authority::new(), new_store(ALL));
    let nodes = start_with_tls(&store, &authority).await;
    let mut silent = Vec::new();
    for _ in 0..300 {
        silent.push(TcpStream::connect(nodes[1].1.local_addr()).await.unwrap());
    }
    nodes[0].1.dial("b").await.map(drop).unwrap();
    assert_eq!(silent[0].read(&mut [0]).await.unwrap(), 0);
    assert!(silent[299].try_read(&mut [0]).is_err());
}

#[tokio::test]
async fn a_handshake_that_does_not_end_is_closed() {
    let config = Config::default().timeout(MOMENT / 5);
    let node = Node::open("a", Disk::default(), new_store(ALL), config).await.unwrap();
    let authority = Authority::new();
    let network =
        authority.secure(transport(&["a"]), "a", naming(&["a"])).start(&node).await.unwrap();
    let mut stream = TcpStream::connect(network.local_addr()).await.unwrap();
    stream.write_all(&[22, 3, 1, 1, 0]).await.unwrap();
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_bad_setting_is_refused_at_start_up_by_its_name() {
    let (node, authority, other) =
        (open("a", &new_store(ALL)).await, Authority::new(), Authority::new());
    let with_b = |address: &str| Transport::new([("a", ANY_PORT), ("b", address)]);
    let tls = |file: &str, params| authority.secure(with_b(ANY_PORT), file, params);
    let files = |ca: PathBuf, pem: &str, key: &str| {
        with_b(ANY_PORT).tls(ca, authority.path(pem), authority.path(key))
    };
    let (mut expired, mut for_servers) = (naming(&["a"]), naming(&["a"]));
    expired.not_after = rcgen::date_time_ymd(2000, 1, 1);
    for_servers.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let pems = [&authority, &other].map(|it| fs::read_to_string(it.path("ca.pem")).unwrap());
    fs::write(other.path("joined.pem"), format!("{}{}", pems[0].trim_end(), pems[1])).unwrap();
    fs::write(other.path("marked.pem"), format!("{}\u{feff}{}", pems[0], pems[1])).unwrap();
    let taken = std::net::TcpListener::bind(ANY_PORT).unwrap();
    for (transport, expected) in [
        (with_b("192.0.2.1:7000"), "addresses: \"192.0.2.1:7000\" is not on loopback"),
        (with_b("b.invalid:7000"), "addresses: \"b.invalid:7000\" is not on loopback"),
        (with_b("127.0.0.1"), "addresses: \"127.0.0.1\" is not HOST:PORT"),
        (with_b("http://localhost:7000"), "is not HOST:PORT"),
        (with_b(ANY_PORT).listen_on("0.0.0.0:0"), "listen_on: \"0.0.0.0:0\" is not on loopback"),
        (
            with_b(ANY_PORT).listen_on(taken.local_addr().unwrap().to_string()),
            "cannot be listened on",
        ),
        (transport(&["b"]), "addresses: the transport has no address for \"a\""),
        (transport(&["a", "A"]), "addresses: \"A\" is there twice"),
        (
            Transport::new([("a", "127.0.0.1:1"), ("b", " 127.0.0.1:1")]),
            "addresses: two nodes have",
        ),
        (
            authority.secure(transport(&["a", "b c"]), "a", naming(&["a"])),
            "must be a valid DNS name",
        ),
        (
            tls("a", naming(&["a"])).insecure_plain_text(),
            "insecure_plain_text: it cannot go with tls",
        ),
        (tls("b", naming(&["b"])), "not valid for name \"a\""),
        (tls("both", naming(&["a", "b"])), "the certificate is for both"),
        (tls("expired", expired), "expired"),
        (tls("server", for_servers), "client authentication"),
        (files(other.path("ca.pem"), "a.pem", "a.key"), "signed by none of the authorities"),
        (files(other.path("joined.pem"), "a.pem", "a.key"), "a certificate that cannot be read"),
        (files(other.path("marked.pem"), "a.pem", "a.key"), "a certificate that cannot be read"),
        (files(other.path("none.pem"), "a.pem", "a.key"), "none.pem"),
        (files(authority.path("ca.pem"), "a.key", "a.pem"), "has no certificate in PEM"),
        (files(authority.path("ca.pem"), "a.pem", "a.pem"), "has no unencrypted key"),
        (files(authority.path("ca.pem"), "a.pem", "b.key"), "cannot be used with"),
    ] {
        let error = transport.start(&node).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let network = transport(&["a"]).start(&node).await.unwrap();
    assert_eq!(network.set_address("b", "192.0.2.1:7000").unwrap_err().setting(), "addresses");
}

#[tokio::test]
async fn plain_text_beyond_loopback_must_be_asked_for() {
    // No policy lists z, so nothing dials it.
    let node = open("a", &new_store("a")).await;
    let network = transport(&["a"]).insecure_plain_text().start(&node).await.unwrap();
    network.set_address("z", "192.0.2.1:7000").unwrap();
}
