//! Finds a member of the etcd cluster that answers. The client's own balancer would keep sending to one
//! that has gone silent.

use std::sync::OnceLock;
use std::time::Duration;
use std::{fmt, io};

use etcd_client::{Client, ConnectOptions, Error, GetOptions, KvClient};
use syncrep::limits;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

/// How long an endpoint gets. It is short while etcd is fast, since a failover may be waiting.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);
const MOST_PATIENCE: Duration = Duration::from_secs(5);
/// How many times one call tries each endpoint.
const ROUNDS: usize = 3;

pub(crate) struct Endpoints {
    urls: Vec<String>,
    options: Option<ConnectOptions>,
    /// A key that the client may read. The answer to a read says which etcd cluster an endpoint belongs to.
    key: String,
    /// Taken from the first endpoint that answered.
    cluster_id: OnceLock<u64>,
    next: Mutex<Attempt>,
}

#[derive(Clone)]
struct Attempt {
    endpoint: usize,
    /// `Some` if the last call to this endpoint succeeded.
    client: Option<KvClient>,
    patience: Duration,
}

impl Endpoints {
    pub(crate) fn new(urls: Vec<String>, key: &str, options: Option<ConnectOptions>) -> Self {
        let urls = urls.iter().map(|url| url.trim().to_owned()).collect();
        let next = Mutex::new(Attempt { endpoint: 0, client: None, patience: LEAST_PATIENCE });
        Self { urls, options, key: key.into(), cluster_id: OnceLock::new(), next }
    }

    async fn connect(&self, url: &str) -> Result<KvClient, Error> {
        let mut client = Client::connect([url], self.options.clone()).await?.kv_client();
        let answer = client.get(&*self.key, Some(GetOptions::new().with_count_only())).await?;
        let id = answer.header().map_or(0, |header| header.cluster_id());
        if *self.cluster_id.get_or_init(|| id) != id {
            return Err(Error::InvalidArgs("it is of another etcd cluster than the others".into()));
        }
        Ok(client.max_decoding_message_size(2 * limits::ENCODED_BYTES))
    }

    /// Looks for mistakes that would otherwise show only on the day when the first endpoint fails.
    pub(crate) async fn check(&self) -> io::Result<()> {
        let refused = |why: String| {
            Err(io::Error::new(io::ErrorKind::InvalidInput, format!("endpoints: {why}")))
        };
        if self.urls.is_empty() {
            return refused("there are none".into());
        }
        for url in &self.urls {
            if let Ok(Err(error @ (Error::InvalidArgs(_) | Error::InvalidUri(_)))) =
                timeout(LEAST_PATIENCE, self.connect(url)).await
            {
                return refused(format!("{url:?}: {error}"));
            }
        }
        Ok(())
    }

    /// `request` may be begun several times, and dropped at any point.
    pub(crate) async fn call<T, F>(&self, request: impl Fn(KvClient) -> F) -> io::Result<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let Attempt { mut endpoint, mut client, mut patience } = self.next.lock().await.clone();
        let mut failures = vec![String::new(); self.urls.len()];
        for _ in 0..ROUNDS * self.urls.len() {
            let (url, known, began) = (&self.urls[endpoint], client.take(), Instant::now());
            let outcome = timeout(patience, async {
                let client = match known {
                    Some(client) => client,
                    None => self.connect(url).await?,
                };
                request(client.clone()).await.map(|result| (client, result))
            });
            let why = match outcome.await {
                Ok(Ok((client, result))) => {
                    // The next may be a swap, which takes two requests.
                    let patience = (4 * began.elapsed()).clamp(LEAST_PATIENCE, MOST_PATIENCE);
                    *self.next.lock().await = Attempt { endpoint, client: Some(client), patience };
                    return Ok(result);
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => {
                    let more = MOST_PATIENCE.min(3 * patience);
                    format!("no answer in {:?}", std::mem::replace(&mut patience, more))
                }
            };
            failures[endpoint] = format!("{url:?}: {why}");
            endpoint = (endpoint + 1) % self.urls.len();
            // The caller may give up before we are through.
            *self.next.lock().await = Attempt { endpoint, client: None, patience };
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
