//! Whether a standby has WAL in its files that it has yet to replay.
//!
//! Its wait event may never show that it has none: it spends all its time in a `restore_command` that is
//! slow to fail, and runs that before it opens each new segment too. So this reads the WAL itself.

use anyhow::Result;
use syncrep::Lsn;
use syncrep_postgres::Connection;

use crate::session::query_json;

const RECORD_HEADER_BYTES: u64 = 24;
/// PostgreSQL writes no longer record.
const LONGEST_RECORD: u64 = 1 << 30;

struct Files<'a> {
    server: &'a mut Connection,
    timeline: u32,
    page_bytes: u64,
    segment_bytes: u64,
}

/// `true` only if no whole record follows `replayed`. The role must be allowed `pg_read_binary_file`.
pub async fn is_at_end(server: &mut Connection, timeline: u32, replayed: Lsn) -> Result<bool> {
    let layout = format!(
        "SELECT json_build_array(wal_block_size, bytes_per_wal_segment, EXISTS (SELECT FROM pg_ls_waldir()
             WHERE name ~ '^[0-9A-F]{{24}}$' AND left(name, 8) > '{timeline:08X}')) FROM pg_control_init()"
    );
    let (page_bytes, segment_bytes, has_later_timeline): (_, _, bool) =
        query_json(server, &layout).await?;
    let mut files = Files { server, timeline, page_bytes, segment_bytes };
    // The segment that it has last replayed from shows that we read the right files, in the right byte order.
    let is_readable =
        files.has_page(replayed.get().saturating_sub(1) / segment_bytes * segment_bytes).await?;
    Ok(is_readable && !has_later_timeline && !files.may_have_record_at(replayed.get()).await?)
}

impl Files<'_> {
    async fn may_have_record_at(&mut self, mut at: u64) -> Result<bool> {
        if at.is_multiple_of(self.page_bytes) {
            if !self.has_page(at).await? {
                return Ok(false);
            }
            at += self.page_header_bytes(at);
        }
        // A record starts with its length, its transaction, and the position of the one before. The rest of a
        // page that is only partly written has zeros, or the bytes of a segment that was recycled.
        let on_page = self.page_bytes - at % self.page_bytes;
        let Some(header) = self.read(at, on_page.min(16)).await? else { return Ok(true) };
        let length = number(&header[..4]);
        let follows_on = header.get(8..16).map(number).is_none_or(|previous| {
            previous < at && at - previous <= LONGEST_RECORD.max(self.segment_bytes)
        });
        if !(RECORD_HEADER_BYTES..=LONGEST_RECORD).contains(&length) || !follows_on {
            return Ok(false);
        }
        // WAL is sent in whole records or whole pages, so a record that is cut short lacks its last page.
        let (mut page, mut room) = (at - at % self.page_bytes, on_page);
        while room < length {
            page += self.page_bytes;
            room += self.page_bytes - self.page_header_bytes(page);
        }
        self.has_page(page).await
    }

    fn page_header_bytes(&self, page: u64) -> u64 {
        if page.is_multiple_of(self.segment_bytes) { 40 } else { 24 }
    }

    /// Each page has its own position in its header.
    async fn has_page(&mut self, page: u64) -> Result<bool> {
        Ok(self.read(page + 8, 8).await?.is_some_and(|address| number(&address) == page))
    }

    /// `None` if there is no such file.
    async fn read(&mut self, at: u64, length: u64) -> Result<Option<Vec<u8>>> {
        let (high, low) = (at >> 32, (at & u64::from(u32::MAX)) / self.segment_bytes);
        let (file, offset) =
            (format!("{:08X}{high:08X}{low:08X}", self.timeline), at % self.segment_bytes);
        let query = format!(
            "SELECT to_json(array(SELECT get_byte(bytes, generate_series(0, length(bytes) - 1))
             FROM pg_read_binary_file('pg_wal/{file}', {offset}, {length}, true) bytes))"
        );
        let bytes: Vec<u8> = query_json(self.server, &query).await?;
        Ok((bytes.len() as u64 == length).then_some(bytes))
    }
}

/// Little-endian.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}
