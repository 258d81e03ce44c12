//! Code that is not ours, run from inside a call, may itself call the coordinator or stall.
//!
//! Wakers that do so are in waits.rs.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use support::*;

/// A guard against a hang, not a measure of speed.
const DEADLOCKED: Duration = Duration::from_secs(60);

fn assert_returns(calls: impl FnOnce() + Send + 'static) {
    let (returned, has_returned) = mpsc::channel();
    std::thread::spawn(move || (calls(), returned.send(())));
    has_returned.recv_timeout(DEADLOCKED).expect("a call has deadlocked or panicked");
}

#[test]
fn no_call_runs_what_the_host_has_deferred_to_crossbeam() {
    assert_returns(|| {
        let rep = coordinator("ANY 1 (a, b)");
        let (a, still_deferred) = (connect_at(&rep, "a", 1), Arc::new(()));
        let (guard, witness) = (crossbeam_epoch::pin(), Arc::clone(&still_deferred));
        guard.defer(move || drop((a, witness)));
        guard.flush();
        drop(guard);
        for offset in 1..1000 {
            rep.set_policy(rep.policy());
            connect_at(&rep, "b", offset).set_voting(false);
        }
        assert_eq!(Arc::strong_count(&still_deferred), 2);
    });
}

#[cfg(feature = "tracing")]
#[test]
fn a_stalled_log_subscriber_holds_up_no_other_thread_and_the_log_ends_on_the_truth() {
    use std::io::{self, Write};
    use std::sync::{Barrier, Mutex};

    run_alone!();

    /// Stalls before it writes that the quorum is lost.
    struct Log {
        lines: Mutex<Vec<String>>,
        stall: Barrier,
    }

    impl Write for &Log {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let line = String::from_utf8_lossy(bytes);
            if let Some((_, event)) = line.trim_end().split_once("sealed_log quorum ") {
                if event.starts_with("lost") {
                    self.stall.wait();
                    self.stall.wait();
                }
                self.lines.lock().unwrap().push(event.to_owned());
            }
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let log = Arc::new(Log { lines: Mutex::default(), stall: Barrier::new(2) });
    let subscriber = tracing_subscriber::fmt().without_time().with_target(false).with_ansi(false);
    subscriber.with_thread_names(true).with_writer(Arc::clone(&log)).init();
    // The log is the whole process's, so the names of the threads pick out this test's events.
    fn logged<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> impl FnOnce() -> T {
        let thread = std::thread::Builder::new().name("sealed_log".into()).spawn(call).unwrap();
        move || thread.join().unwrap()
    }

    let rep = coordinator("ANY 1 (a, b)");
    let a = connect_at(&rep, "a", 1);
    let disconnected = logged(move || drop(a));
    log.stall.wait();
    let _b = logged(move || connect_at(&rep, "b", 2))();
    let meanwhile = log.lines.lock().unwrap().clone();
    log.stall.wait();
    disconnected();
    assert_eq!(meanwhile, ["reached"]);
    assert_eq!(*log.lines.lock().unwrap(), ["reached", "lost: commits will wait", "reached"]);
    std::mem::forget(_b);
}

#[cfg(all(feature = "tracing", feature = "replslot"))]
#[test]
fn a_log_subscriber_may_use_the_store_whose_slot_is_lost() {
    use syncrep::Lsn;
    use syncrep::replslot::{NewSlot, SlotStore};

    assert_returns(|| {
        let directory = tempfile::tempdir().unwrap();
        let store = SlotStore::open(&directory, Lsn::ZERO).unwrap();
        drop(store.create(NewSlot::physical("a", Lsn::ZERO), "me").unwrap());
        store.set_cap(Some(10));

        let (in_subscriber, (saw, seen)) = (store.clone(), mpsc::channel());
        let subscriber = tracing_subscriber::fmt().with_writer(move || {
            in_subscriber.sync().unwrap();
            saw.send(in_subscriber.list()[0].is_lost()).unwrap();
            std::io::sink()
        });
        let _only_here = tracing::subscriber::set_default(subscriber.finish());
        assert_eq!((store.trim(Lsn::new(99)), seen.try_recv()), (Lsn::new(99), Ok(true)));
    });
}
