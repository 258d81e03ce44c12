//! Follows docs/service.md, with its three machines as three processes on loopback.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;

use crate::server::Etcd;
use crate::servers::{free_addresses, once_ready};

const GUIDE: &str = include_str!("../../../../docs/service.md");
const NAMES: [&str; 3] = ["a", "b", "c"];

/// What the guide takes as given: an etcd with an authority of its own.
const CERTIFICATES_OF_ETCD: &str = "
key='-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
openssl req $key -subj /CN=etcd-ca -keyout etcd-ca.key -out etcd-ca.pem
for name in etcd etcd-client; do
    openssl req $key -subj /CN=$name -CA etcd-ca.pem -CAkey etcd-ca.key -keyout $name.key -out $name.pem \\
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
done";

/// The guide's block of shell that has `words`.
fn step(words: &str) -> &'static str {
    let mut blocks = GUIDE.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.find(|block| block.contains(words)).unwrap()
}

async fn ask(address: &str, request: &str, expected: &str) -> Result<(), String> {
    let exchange = async {
        let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
        stream.write_all(format!("{request}\n").as_bytes()).await?;
        stream.shutdown().await?;
        stream.read_to_string(&mut answer).await.map(|_| answer)
    };
    let answer = exchange.await.map_err(|error| error.to_string())?;
    if answer.contains(expected) { Ok(()) } else { Err(answer) }
}

#[tokio::test]
async fn the_service_runs_on_etcd_and_tls_and_outlives_both_its_store_and_its_primary() {
    let directory = tempfile::tempdir().unwrap();
    let shell = |script: &str| {
        let mut command = Command::new("bash");
        command.args(["-ec", script]).current_dir(directory.path()).kill_on_drop(true);
        command
    };
    for script in [step("openssl"), CERTIFICATES_OF_ETCD] {
        let output = shell(script).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    // Cargo builds the examples for a whole `cargo test`.
    let built = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples/kv");
    std::os::unix::fs::symlink(built.canonicalize().unwrap(), directory.path().join("kv")).unwrap();

    let (etcd, addresses) = (Etcd::spawn::<1>(Some(directory.path())), free_addresses::<6>());
    let (peers, clients) = addresses.split_at(3);
    let peers =
        Vec::from_iter(NAMES.iter().zip(peers).map(|(name, address)| format!("{name}={address}")));
    // The guide's own settings have sample addresses, which must not be dialled.
    assert!(["export KV_ETCD=", "export KV_PEERS="].iter().all(|it| step("KV_ETCD").contains(it)));
    let kv = |script: &str| {
        let mut command = shell(script);
        command.env("KV_ETCD", &etcd.urls[0]).env("KV_PEERS", peers.join(" "));
        command
    };
    once_ready(async || {
        let output = kv(step("kv create")).output().await.unwrap();
        output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr))
    })
    .await;
    let start = |(name, address): (&&str, &String)| {
        let command =
            step("kv run").replace("run a 127.0.0.1:7001", &format!("run {name} {address}"));
        assert!(command.contains(address));
        kv(&format!("exec {command}")).spawn().unwrap()
    };
    let mut nodes = Vec::from_iter(NAMES.iter().zip(clients).map(start));

    let put = async |among: &[usize], pair: &str| {
        for &node in among {
            if ask(&clients[node], &format!("put {pair}"), "ok\n").await.is_ok() {
                return Ok(node);
            }
        }
        Err("no node leads")
    };
    once_ready(async || ask(&clients[0], "status", "survivable losses: 1").await).await;
    etcd.signal(0, "STOP").await;
    let primary = put(&[0, 1, 2], "colour red").await.unwrap();
    ask(&clients[(primary + 1) % 3], "get colour", "ok red").await.unwrap();
    etcd.signal(0, "CONT").await;

    nodes[primary].kill().await.unwrap();
    let others = [(primary + 1) % 3, (primary + 2) % 3];
    once_ready(async || put(&others, "size 9").await).await;
    ask(&clients[others[0]], "get colour", "ok red").await.unwrap();
}
