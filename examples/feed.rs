//! One publisher, several readers, and one of them slow. The slow one misses updates, and holds up nobody.
//!
//! Run it with `cargo run --example feed`.

use std::{error::Error, thread, time::Duration};

use drainline::{Address, Selector, Worker};

type Failure = Box<dyn Error + Send + Sync>;

const SUBSCRIBE: u64 = u64::MAX;
const UPDATES: u64 = 20_000;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Failure> {
    let mut publisher = Worker::new()?;
    let address = publisher.address();
    let readers = [0, 0, 200]
        .map(|pause| thread::spawn(move || read(&address, Duration::from_micros(pause))));

    let mut subscribers = Vec::new();
    while subscribers.len() < readers.len() {
        subscribers.push((publisher.recv(SUBSCRIBE, &mut [], TIMEOUT)?.source, 0));
    }
    for update in 0..UPDATES {
        for (subscriber, skipped) in &mut subscribers {
            // A reader that is behind pushes back on its own link alone. Here that costs it the update.
            match publisher.try_send(*subscriber, update, &[update as u8; 100]) {
                Err(drainline::Error::Full(_)) => *skipped += 1,
                other => other?,
            }
        }
        publisher.wait_any(Duration::from_micros(5));
    }
    // This does not wait for the slow reader: what it has yet to read stays in shared memory.
    let report = publisher.close_all(TIMEOUT)?;
    drop(publisher);

    let skipped: u64 = subscribers.iter().map(|(_, skipped)| skipped).sum();
    let mut received = 0;
    for reader in readers {
        received += reader.join().map_err(|_| "a reader panicked")??;
    }
    println!("{report}; {skipped} skipped");
    assert_eq!((received, received + skipped), (report.delivered, 3 * UPDATES));
    println!("every update is accounted for");
    Ok(())
}

fn read(publisher: &Address, pause: Duration) -> Result<u64, Failure> {
    // A worker takes in messages ahead of its receives. A small limit on that makes a slow reader push back soon.
    let mut worker = Worker::builder().unexpected_messages(100).build()?;
    let publisher = worker.connect(publisher)?;
    worker.send(publisher, SUBSCRIBE, &[], TIMEOUT)?;

    let (mut update, mut received) = ([0; 100], 0);
    loop {
        match worker.recv(Selector::ANY.from_peer(publisher), &mut update, TIMEOUT) {
            Ok(envelope) => assert_eq!(update[0], envelope.tag as u8),
            Err(drainline::Error::PeerClosed(_)) => return Ok(received),
            Err(error) => return Err(error.into()),
        }
        received += 1;
        if !pause.is_zero() {
            thread::sleep(pause);
        }
    }
}
