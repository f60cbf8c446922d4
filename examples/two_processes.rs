//! A parent and a child exchange tagged messages, and close with no barrier.
//!
//! Run it with `cargo run --example two_processes`.

use std::{env, error::Error, process::Command, time::Duration};

use drainline::{Address, Selector, Worker};

const GREETING: u64 = 1;
const PICTURE: u64 = 2;
const TIMEOUT: Duration = Duration::from_secs(30);
/// Unlike an argument, a variable is hidden from other users, and an address is a secret.
const PARENT: &str = "PARENT_ADDRESS";

fn main() -> Result<(), Box<dyn Error>> {
    match env::var(PARENT) {
        Ok(address) => child(address.parse()?),
        Err(_) => parent(),
    }
}

fn child(parent: Address) -> Result<(), Box<dyn Error>> {
    let mut worker = Worker::new()?;
    let parent = worker.connect(&parent)?;
    worker.send(parent, GREETING, b"hello from the child", TIMEOUT)?;

    // A pool buffer is shared memory, so the parent can read it where it lies.
    let mut picture = worker.alloc(8 << 20)?;
    picture.fill(0xab);
    worker.post_send(parent, PICTURE, picture);

    // The parent has not polled once, and need not for this to finish.
    println!("child: closed with {}", worker.close(parent, TIMEOUT)?);
    Ok(())
}

fn parent() -> Result<(), Box<dyn Error>> {
    let mut worker = Worker::new()?;
    let status =
        Command::new(env::current_exe()?).env(PARENT, worker.address().to_string()).status()?;
    println!("parent: the child ended with {status}");

    let mut text = [0; 64];
    let greeting = worker.recv(GREETING, &mut text, TIMEOUT)?;
    println!("parent: {}", str::from_utf8(&text[..greeting.len])?);

    let from_child = Selector::ANY.from_peer(greeting.source);
    let receive = worker.post_recv_loan(from_child, 16 << 20);
    let picture = worker.wait(receive, TIMEOUT).ok_or("the picture did not come")?;
    println!(
        "parent: borrowed {} bytes, in place: {}",
        picture.result()?.len,
        picture.loan.is_in_place()
    );

    // Only after its last message does a peer read as closed.
    if let Err(end) = worker.recv(from_child, &mut text, TIMEOUT) {
        println!("parent: {end}");
    }
    Ok(())
}
