//! A server that answers requests from clients that come, go and crash. It sleeps when there is nothing to do.
//!
//! Run it with `cargo run --example request_reply`.

use std::{env, error::Error, process::Command, time::Duration};

use drainline::{Completion, Place, Selector, Worker};

/// The top bit tells replies from requests, and the rest of a tag numbers the request.
const REPLY: u64 = 1 << 63;
const REQUESTS: Selector = Selector::masked(0, REPLY);
const LONGEST_REQUEST: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    match &env::args().collect::<Vec<_>>()[1..] {
        [name, manner] => client(&Place::name(name), manner == "crash"),
        _ => server(),
    }
}

fn client(place: &Place, crashes: bool) -> Result<(), Box<dyn Error>> {
    let mut worker = Worker::new()?;
    let server = worker.dial(place, TIMEOUT)?;
    let mut reply = [0; LONGEST_REQUEST];
    for number in 0..100 {
        worker.send(server, number, format!("request {number}").as_bytes(), TIMEOUT)?;
        if crashes && number == 49 {
            // Exiting drops nothing, so to the server this is the same as being killed.
            std::process::exit(1);
        }
        // Naming the server makes its death an error here, rather than a wait.
        let envelope =
            worker.recv(Selector::tag(REPLY | number).from_peer(server), &mut reply, TIMEOUT)?;
        assert_eq!(&reply[..envelope.len], format!("REQUEST {number}").as_bytes());
    }
    worker.close(server, TIMEOUT)?;
    Ok(())
}

fn server() -> Result<(), Box<dyn Error>> {
    let name = format!("shouting-{}", std::process::id());
    let mut worker = Worker::new()?;
    worker.listen(&Place::name(&name))?;

    let waker = worker.waker()?;
    let clients = std::thread::spawn(move || {
        let run = |manner: &str| Command::new(env::current_exe()?).args([&*name, manner]).status();
        let statuses = ["behave", "crash", "behave"].map(run);
        waker.wake();
        statuses
    });

    for _ in 0..16 {
        worker.post_recv(REQUESTS, Vec::with_capacity(LONGEST_REQUEST));
    }
    let mut served = 0;
    while let Some(completion) = worker.wait_any(Duration::MAX) {
        // Each buffer goes round: it receives a request, carries the reply, and is posted again.
        match completion {
            Completion::Received(mut request) => match request.result() {
                Ok(envelope) => {
                    served += 1;
                    request.buffer.make_ascii_uppercase();
                    worker.post_send(envelope.source, REPLY | envelope.tag, request.buffer);
                }
                Err(error) => {
                    println!("a bad request: {error}");
                    worker.post_recv(REQUESTS, request.buffer);
                }
            },
            Completion::Sent(reply) => {
                worker.post_recv(REQUESTS, reply.buffer);
            }
            _ => {}
        }
    }

    let statuses = clients.join().map_err(|_| "the thread that runs the clients panicked")?;
    let succeeded = statuses.into_iter().flatten().filter(|status| status.success()).count();
    println!("served {served} requests; {succeeded} of 3 clients finished");
    // The reply to the client that crashed may show here, as the one that was not delivered.
    match worker.close_all(TIMEOUT) {
        Ok(report) | Err(drainline::Error::Undelivered { report, .. }) => {
            println!("replies: {report}")
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
