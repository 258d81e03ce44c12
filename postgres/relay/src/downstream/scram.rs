//! The server's side of SCRAM-SHA-256 (RFC 5802), with channel binding. It has no I/O.
//!
//! pgwire has one too, but it works the binding out from a list of signature algorithms that lacks
//! RSA-PSS, and it cannot be given the right one.

use anyhow::{Context, Result, bail, ensure};
use openssl::base64::{decode_block, encode_block};
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sha::sha256;
use openssl::sign::Signer;

pub const ITERATIONS: usize = 4096;
const PLAIN: &str = "SCRAM-SHA-256";
const BOUND: &str = "SCRAM-SHA-256-PLUS";

type Hash = [u8; 32];

/// The keys that are derived from a password. That is slow on purpose, so it is done once and not
/// for each login.
pub struct Verifier {
    salt: [u8; 16],
    stored_key: Hash,
    server_key: Hash,
}

/// An exchange that waits for the client's proof.
pub struct Challenge {
    pub message: String,
    /// What the client's last message must start with: its view of the channel, and both nonces.
    expected: String,
    client_first: String,
}

pub fn mechanisms(binding: Option<&[u8]>) -> Vec<String> {
    binding.map(|_| BOUND).into_iter().chain([PLAIN]).map(String::from).collect()
}

impl Verifier {
    pub fn new(password: &str) -> Result<Self> {
        // As in PostgreSQL, a password that SASLprep refuses is taken as it is.
        let password = stringprep::saslprep(password).unwrap_or(password.into());
        let (salt, mut salted) = (random()?, Hash::default());
        openssl::pkcs5::pbkdf2_hmac(
            password.as_bytes(),
            &salt,
            ITERATIONS,
            MessageDigest::sha256(),
            &mut salted,
        )?;
        let stored_key = sha256(&hmac(&salted, "Client Key")?);
        Ok(Self { salt, stored_key, server_key: hmac(&salted, "Server Key")? })
    }

    /// Answers the client's first message. `binding` is there if we offered to bind the channel.
    pub fn challenge(
        &self,
        mechanism: &str,
        first: &[u8],
        binding: Option<&[u8]>,
    ) -> Result<Challenge> {
        let (flag, client_first) =
            str::from_utf8(first)?.split_once(",,").context("bad SCRAM header")?;
        let bound_to = match (mechanism, flag, binding) {
            (BOUND, "p=tls-server-end-point", Some(binding)) => binding,
            // With "y" it believes that we cannot bind. If we can, somebody has hidden our offer.
            (PLAIN, "n", _) | (PLAIN, "y", None) => &[],
            _ => bail!("its choice of channel binding is not one that was offered"),
        };
        let mut fields = client_first.split(',');
        let nonce = fields.next().filter(|user| user.starts_with("n=")).and(fields.next());
        let nonce = nonce.filter(|nonce| nonce.starts_with("r=")).context("bad SCRAM nonce")?;
        let nonces = format!("{nonce}{}", encode_block(&random::<18>()?));
        let channel = encode_block(&[flag.as_bytes(), b",,", bound_to].concat());
        Ok(Challenge {
            message: format!("{nonces},s={},i={ITERATIONS}", encode_block(&self.salt)),
            expected: format!("c={channel},{nonces}"),
            client_first: client_first.to_owned(),
        })
    }

    /// Checks the client's last message, and returns our own proof.
    pub fn verify(&self, challenge: &Challenge, last: &[u8]) -> Result<String> {
        let (signed, proof) =
            str::from_utf8(last)?.rsplit_once(",p=").context("it gave no proof")?;
        ensure!(signed == challenge.expected, "its nonce or its view of the channel is wrong");
        let proof = Hash::try_from(decode_block(proof)?).ok().context("its proof is malformed")?;
        let transcript = format!("{},{},{signed}", challenge.client_first, challenge.message);
        let signature = hmac(&self.stored_key, &transcript)?;
        let client_key: Hash = std::array::from_fn(|index| proof[index] ^ signature[index]);
        ensure!(openssl::memcmp::eq(&sha256(&client_key), &self.stored_key), "its proof is wrong");
        Ok(format!("v={}", encode_block(&hmac(&self.server_key, &transcript)?)))
    }
}

fn hmac(key: &Hash, text: &str) -> Result<Hash> {
    let (key, mut hash) = (PKey::hmac(key)?, Hash::default());
    Signer::new(MessageDigest::sha256(), &key)?.sign_oneshot(&mut hash, text.as_bytes())?;
    Ok(hash)
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    openssl::rand::rand_bytes(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// libpq, in the tests with real servers, covers the exchanges that should succeed.
    #[test]
    fn a_downgrade_or_another_channel_is_refused() {
        let (verifier, binding) = (Verifier::new("secret").unwrap(), Some(&[1, 2, 3][..]));
        for (mechanism, first, binding) in [
            (PLAIN, "y,,n=,r=x", binding),
            (PLAIN, "p=tls-server-end-point,,n=,r=x", binding),
            (BOUND, "n,,n=,r=x", binding),
            (BOUND, "p=tls-server-end-point,,n=,r=x", None),
            (PLAIN, "n,,m=extension,n=,r=x", None),
            (PLAIN, "", None),
        ] {
            assert!(verifier.challenge(mechanism, first.as_bytes(), binding).is_err(), "{first}");
        }
        let first = b"p=tls-server-end-point,,n=,r=x";
        let [ours, other] =
            [binding, Some(&[9])].map(|it| verifier.challenge(BOUND, first, it).unwrap());
        let refusal = |signed: &str| {
            let last = format!("{signed},p={}", encode_block(&[0; 32]));
            verifier.verify(&ours, last.as_bytes()).unwrap_err().to_string()
        };
        let (other_channel, nonces) =
            (other.expected.split_once(',').unwrap().0, ours.expected.split_once(',').unwrap().1);
        assert!(refusal(&format!("{other_channel},{nonces}")).contains("view of the channel"));
        assert_eq!(refusal(&ours.expected), "its proof is wrong");
    }
}
