//! Drives an mlx5 adapter's rings directly: a batch of sends, a write, an atomic, a read, a drain.
//!
//! With no adapter, run it on the software NIC:
//! `cargo build --example raw_rings && cargo run -- softnic -- target/debug/examples/raw_rings`

use std::error::Error;
use std::time::{Duration, Instant};

use drainline::mlx5::{Access, Adapter, CqeSize, Payload, Retries, Work};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub(crate) fn main() -> Result<()> {
    let adapter = Adapter::open(&Default::default())?;
    println!("opened {}", adapter.device().port());
    let mut completions = adapter.completion_queue(128, CqeSize::Bytes64)?;
    let mut receiver = adapter.receiver(15, 1024, CqeSize::Bytes128)?;

    // Two processes would exchange these addresses, by any means.
    let mut client = adapter.rc(64, &completions, &receiver)?;
    let mut server = adapter.rc(64, &completions, &receiver)?;
    client.connect(&server.address(), Access::empty(), Retries::default())?;
    server.connect(&client.address(), Access::all(), Retries::default())?;

    // Three requests, one doorbell.
    for word in ["one", "two", "three"] {
        client.post(&(), Work::send(Payload::inline(word.as_bytes())))?;
    }
    client.ring();
    for _ in 0..3 {
        let bytes = wait(|| Some(receiver.poll()?.message.map(|message| message.bytes.to_vec())))??;
        println!("received {}", String::from_utf8(bytes)?);
    }

    // The server's program takes no part in these. Only the last asks for a completion.
    let counter = adapter.buffer(8, Access::all())?;
    let results = adapter.buffer(16, Access::LOCAL_WRITE)?;
    let at = counter.remote(0);
    client.post(&(), Work::write(Payload::inline(&40u64.to_ne_bytes()), at))?;
    client.post(&(), Work::fetch_add(at, 2, results.slice(0..8)))?;
    client.submit(&(), Work::read(at, results.slice(8..16)).fenced().signalled())?;
    while client.outstanding() > 0 {
        let completion = wait(|| completions.poll())?;
        completion.result?;
        client.complete(&completion);
    }
    let mut value = [0; 8];
    results.read(8, &mut value);
    assert_eq!(u64::from_ne_bytes(value), 42);

    for queue in [&mut client, &mut server] {
        queue.stop()?;
        wait(|| {
            while let Some(completion) = completions.poll() {
                queue.complete(&completion);
            }
            queue.is_drained().then_some(())
        })?;
    }
    println!("drained");
    Ok(())
}

/// Polls until there is an answer, for at most ten seconds.
fn wait<T>(mut poll: impl FnMut() -> Option<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(10);
    while Instant::now() < deadline {
        if let Some(answer) = poll() {
            return Ok(answer);
        }
    }
    Err("the adapter did not answer".into())
}
