//! Finds a member of the etcd cluster that answers. The client's own balancer would keep sending to one
//! that has gone silent.

use std::time::Duration;
use std::{fmt, io};

use etcd_client::{Client, ConnectOptions, Error, GetOptions, KvClient};
use syncrep::limits;
use tokio::sync::Mutex;
use tokio::time::timeout;

/// How long each endpoint gets, in each round. The first is short, since a failover may be waiting.
const PATIENCE: [Duration; 3] =
    [Duration::from_millis(500), Duration::from_millis(1500), Duration::from_secs(5)];

pub(crate) struct Endpoints {
    urls: Vec<String>,
    options: Option<ConnectOptions>,
    /// The index of the one to try first, and its client if the last call has succeeded.
    current: Mutex<(usize, Option<KvClient>)>,
}

impl Endpoints {
    pub(crate) fn new(urls: Vec<String>, options: Option<ConnectOptions>) -> Self {
        let urls = urls.iter().map(|url| url.trim().to_owned()).collect();
        Self { urls, options, current: Mutex::default() }
    }

    async fn connect(&self, url: &str) -> Result<KvClient, Error> {
        let client = Client::connect([url], self.options.clone()).await?;
        Ok(client.kv_client().max_decoding_message_size(2 * limits::ENCODED_BYTES))
    }

    /// Looks for mistakes that would otherwise show only on the day when the first endpoint fails.
    pub(crate) async fn check(&self, key: &str) -> io::Result<()> {
        let refused = |why: String| {
            Err(io::Error::new(io::ErrorKind::InvalidInput, format!("endpoints: {why}")))
        };
        if self.urls.is_empty() {
            return refused("there are none".into());
        }
        let mut first = None;
        for url in &self.urls {
            let count = Some(GetOptions::new().with_count_only());
            let cluster = async {
                let answer = self.connect(url).await?.get(key, count).await?;
                Ok(answer.header().map(|header| header.cluster_id()))
            };
            match timeout(PATIENCE[0], cluster).await {
                Ok(Err(error @ (Error::InvalidArgs(_) | Error::InvalidUri(_)))) => {
                    return refused(format!("{url:?}: {error}"));
                }
                Ok(Ok(cluster)) => match *first.get_or_insert((url, cluster)) {
                    (other, its) if its != cluster => {
                        return refused(format!(
                            "{other:?} and {url:?} are of different etcd clusters"
                        ));
                    }
                    _ => {}
                },
                Ok(Err(_)) | Err(_) => {}
            }
        }
        Ok(())
    }

    /// `attempt` may be begun several times, and dropped at any point.
    pub(crate) async fn call<T, F>(&self, attempt: impl Fn(KvClient) -> F) -> io::Result<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (mut index, mut known) = self.current.lock().await.clone();
        let mut failures = vec![String::new(); self.urls.len()];
        for patience in PATIENCE.into_iter().flat_map(|it| std::iter::repeat_n(it, self.urls.len()))
        {
            let (url, known) = (&self.urls[index], known.take());
            let outcome = timeout(patience, async {
                let client = match known {
                    Some(client) => client,
                    None => self.connect(url).await?,
                };
                attempt(client.clone()).await.map(|result| (client, result))
            });
            failures[index] = match outcome.await {
                Ok(Ok((client, result))) => {
                    *self.current.lock().await = (index, Some(client));
                    return Ok(result);
                }
                Ok(Err(error)) => format!("{url:?}: {error}"),
                Err(_) => format!("{url:?}: no answer in {patience:?}"),
            };
            index = (index + 1) % self.urls.len();
            // The caller may give up before we are through.
            *self.current.lock().await = (index, None);
        }
        Err(io::Error::other(format!("etcd does not answer: {}", failures.join("; "))))
    }
}

/// The options may hold a password.
impl fmt::Debug for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.urls.fmt(f)
    }
}
