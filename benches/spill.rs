//! One huge transaction through the reorder buffer, beside a plain file of the same bytes.

use std::error::Error;
use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use syncrep::Lsn;
use syncrep::logical::{Record, ReorderBuffer, TableId, Xid};
use syncrep::replslot::{NewSlot, SlotStore};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const GIB: usize = 1 << 30;
const BUDGET: usize = 16 << 20;

fn plain_file(directory: &Path, bytes: usize) -> Result<()> {
    let (path, mut block) = (directory.join("plain"), vec![7; 256 * 1024]);
    let mut file = File::create(&path)?;
    (0..bytes / block.len()).try_for_each(|_| file.write_all(&block))?;
    let mut file = File::open(&path)?;
    while file.read(&mut block)? > 0 {}
    Ok(std::fs::remove_file(path)?)
}

fn transaction(directory: &Path, bytes: usize, change_bytes: usize) -> Result<()> {
    let slot = NewSlot::logical("bench", Lsn::ZERO, Lsn::ZERO).temporary(true);
    let lease = SlotStore::open(directory, Lsn::ZERO)?.create(slot, "bench")?;
    let mut buffer = ReorderBuffer::open(lease, Lsn::ZERO, BUDGET)?;
    let (xid, table, data) = (Xid::new(1), TableId::new(1), &vec![7; change_bytes]);
    for lsn in (0..bytes as u64).step_by(change_bytes) {
        buffer.push(Lsn::new(lsn), Record::Change { xid, subtransaction: None, table, data })?;
    }
    let (mut read, commit) = (0, buffer.push(Lsn::MAX, Record::Commit { xid })?);
    let mut transaction = commit.ok_or("no transaction")?;
    while let Some(change) = transaction.next_change()? {
        read += black_box(change.data()).len();
    }
    assert_eq!(read, bytes.next_multiple_of(change_bytes));
    Ok(())
}

fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let directory = scratch.path();
    let cases: [(&str, &dyn Fn() -> Result<()>); 4] = [
        ("a plain file of 1 GiB", &|| plain_file(directory, GIB)),
        ("1 GiB in changes of 1 KiB", &|| transaction(directory, GIB, 1024)),
        ("1 GiB in changes of 128 bytes", &|| transaction(directory, GIB, 128)),
        ("a tenth of those", &|| transaction(directory, GIB / 10, 128)),
    ];
    let mut seconds = [[0.0; 5]; 4];
    for round in 0..5 {
        for (seconds, (_, case)) in seconds.iter_mut().zip(cases) {
            let start = Instant::now();
            case()?;
            seconds[round] = start.elapsed().as_secs_f64();
        }
    }
    seconds.iter_mut().for_each(|rounds| rounds.sort_by(f64::total_cmp));
    let medians = seconds.map(|rounds| rounds[2]);
    for ((name, _), median) in cases.iter().zip(medians).take(3) {
        println!("{name:30} {median:.2} s, {:.2} of the plain file's speed", medians[0] / median);
    }
    println!("ten times the changes take {:.1} times as long", medians[2] / medians[3]);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    if let Some(peak) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        println!("peak resident memory: {}", peak.trim());
    }
    Ok(())
}
