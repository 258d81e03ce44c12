//! A user's program, which `scripts/newcomer` builds against the installed adapters.

use std::sync::Arc;

use syncrep::conformance::check_store;
use syncrep_etcd::EtcdStore;
use syncrep_object_store::{Object, object_store::memory::InMemory};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, etcd, key] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: stores URL KEY".into());
    };
    check_store(async || EtcdStore::connect([etcd], key, None).await).await?;
    let bucket = Arc::new(InMemory::new());
    check_store(async || Object::open(bucket.clone(), key.as_str()).await).await?;
    println!("both stores keep their promises");
    Ok(())
}
