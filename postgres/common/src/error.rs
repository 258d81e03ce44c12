//! Why a server could not be reached, or refused.

/// Each message is one line, and has no password in it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection's settings are wrong, so no server was tried.
    #[error("bad connection settings: {0}")]
    Settings(String),
    /// The connection could not be made, or has broken.
    #[error("{0}")]
    Connection(String),
    /// The server answered with an error.
    #[error("the server says {message:?}")]
    Server {
        /// Its code, such as `42704`.
        sqlstate: String,
        /// Its text.
        message: String,
    },
    /// The server's answer lacks a column, or has something else in it.
    #[error("the server's answer has no valid {0}")]
    Column(&'static str),
}

impl Error {
    /// The code, if the server gave one.
    pub fn sqlstate(&self) -> Option<&str> {
        match self {
            Self::Server { sqlstate, .. } => Some(sqlstate),
            _ => None,
        }
    }

    /// From libpq's own text, which has a line for each host that it tried.
    pub(crate) fn connection(message: &str) -> Self {
        Self::Connection(one_line(message))
    }
}

/// Part of a message may be a server's, so control characters go too.
pub(crate) fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}
