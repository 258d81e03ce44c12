//! One sync overlapped with one round trip, for the records of all clients at once. There is no
//! library, and no task for any client.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

use bytes::{Buf, Bytes};

use crate::disk::{Counted, Disk};
use crate::measure::{Figures, RECORD, Trial, runtime};
use crate::wire::Wire;

pub fn run<D: Disk>(trial: Trial) -> Figures {
    let (directory, runtime) = (tempfile::tempdir().unwrap(), runtime());
    let logs = runtime.block_on(Counted::<D>::three_in(directory.path()));
    let rate = runtime.block_on(runtime.spawn(primary(logs, trial))).unwrap();
    Figures { rate, ..Figures::default() }
}

async fn primary<D: Disk>([own, others @ ..]: [Counted<D>; 3], trial: Trial) -> f64 {
    let mut wires = Vec::new();
    for log in others {
        let [near, far] = Wire::pair().await;
        tokio::spawn(standby(log, far));
        wires.push(near);
    }
    let (batch, start) =
        (Bytes::from(RECORD.repeat(trial.clients)), Instant::now() + trial.time / 4);
    let (mut sent, mut confirmed, mut measured) = (0, 0, 0);
    while Instant::now() < start + trial.time {
        wires.iter_mut().for_each(|wire| wire.queue(|out| out.extend_from_slice(&batch)));
        sent += 1;
        let round_trip = poll_fn(|cx| {
            for wire in &mut wires {
                wire.flush(cx);
                while let Poll::Ready(Some(mut reply)) = wire.poll_message(cx) {
                    confirmed = reply.get_u64().max(confirmed);
                }
            }
            if confirmed == sent { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::join!(biased; own.clone().persist(vec![batch.clone()]), round_trip);
        measured += usize::from(Instant::now() >= start);
    }
    (measured * trial.clients) as f64 / start.elapsed().as_secs_f64()
}

async fn standby<D: Disk>(log: Counted<D>, mut wire: Wire) {
    let mut received = 0_u64;
    loop {
        let mut batches = Vec::new();
        let arrivals = poll_fn(|cx| {
            wire.flush(cx);
            while let Poll::Ready(Some(batch)) = wire.poll_message(cx) {
                batches.push(batch);
            }
            if batches.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        });
        arrivals.await;
        received += batches.len() as u64;
        log.clone().persist(batches).await;
        wire.queue(|out| out.extend(received.to_be_bytes()));
    }
}
