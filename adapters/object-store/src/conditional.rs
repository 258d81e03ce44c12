//! One read, and one conditional write.

use std::io;

use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use syncrep::limits;

/// After refusing a write, MinIO may close the connection just as the client reuses it for the next write.
/// The client does not retry that write, so we do: its condition makes a retry safe.
const REPEATS: usize = 3;

pub(crate) async fn get(
    bucket: &dyn ObjectStore,
    path: &Path,
) -> io::Result<Option<(Vec<u8>, UpdateVersion)>> {
    let found = match bucket.get(path).await {
        Err(Error::NotFound { .. }) => return Ok(None),
        found => found?,
    };
    if found.meta.size > limits::ENCODED_BYTES as u64 {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("{path} is too large for a cluster record"),
        ));
    }
    // S3 and Azure compare the first of these, and Google Cloud Storage the second.
    let version =
        UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
    Ok(Some((found.bytes().await?.into(), version)))
}

/// Writes if the object is at `version` or, if `version` is `None`, if the object does not exist. Even if
/// this returns `false`, the write may have landed.
pub(crate) async fn put_if(
    bucket: &dyn ObjectStore,
    path: &Path,
    version: Option<UpdateVersion>,
    value: &[u8],
) -> io::Result<bool> {
    let mode = version.map_or(PutMode::Create, PutMode::Update);
    let put = || bucket.put_opts(path, value.to_vec().into(), mode.clone().into());
    let mut outcome = put().await;
    for _ in 0..REPEATS {
        if matches!(outcome, Err(Error::Generic { .. })) {
            outcome = put().await;
        }
    }
    match outcome {
        Ok(_) => Ok(true),
        Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => Ok(false),
        Err(error @ (Error::NotImplemented { .. } | Error::NotSupported { .. })) => {
            Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("{bucket} has no conditional writes: {error}"),
            ))
        }
        Err(error) => Err(error.into()),
    }
}
