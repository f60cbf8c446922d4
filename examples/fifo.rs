//! The shared-memory FIFO with no tag layer: a child adds up the records that its parent pushes.
//!
//! Run it with `cargo run --example fifo`.

use std::{env, error::Error, io, process::Command, thread};

use drainline::shm::{self, Consumer};

const RECORDS: u64 = 100_000;

fn main() -> Result<(), Box<dyn Error>> {
    if env::args().nth(1).is_some_and(|role| role == "consume") {
        return consume();
    }
    let (mut producer, segment) = shm::fifo(64 << 10)?;
    let mut child = Command::new(env::current_exe()?).arg("consume").stdin(segment).spawn()?;
    for number in 1..=RECORDS {
        while !producer.push(number, &(number as u32).to_le_bytes()) {
            // The FIFO says nothing of the other side's life.
            if let Some(status) = child.try_wait()? {
                return Err(format!("the consumer ended early with {status}").into());
            }
        }
    }
    if child.wait()?.success() { Ok(()) } else { Err("the consumer failed".into()) }
}

fn consume() -> Result<(), Box<dyn Error>> {
    let mut consumer = Consumer::attach(io::stdin())?;
    let (mut last, mut sum) = (0, 0);
    while last < RECORDS {
        let mut value = [0; 4];
        match consumer.pop(|number, body| (number, body.copy_into(&mut value)))? {
            Some((number, _)) => (last, sum) = (number, sum + u64::from(u32::from_le_bytes(value))),
            None => thread::yield_now(),
        }
    }
    println!("{last} records add up to {sum}");
    Ok(())
}
