//! Three stages work on large frames, and the library copies none: each writes into a pool buffer, and the next
//! reads it there, as a loan.
//!
//! Run it with `cargo run --example pipeline`.

use std::{error::Error, thread, time::Duration};

use drainline::{Loan, Op, Peer, Place, Selector, Sent, Worker};

type Failure = Box<dyn Error + Send + Sync>;

const FRAME: usize = 4 << 20;
const FRAMES: u64 = 50;
/// How many frames a stage may have out at once, which is what slows a fast stage to the pace of the next.
const DEPTH: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Failure> {
    let place = |stage| Place::name(format!("pipeline-{}-{stage}", std::process::id()));
    let (invert_at, sum_at) = (place("invert"), place("sum"));
    thread::scope(|scope| {
        let stages = [
            scope.spawn(|| produce(&invert_at)),
            scope.spawn(|| invert(&invert_at, &sum_at)),
            scope.spawn(|| sum(&sum_at)),
        ];
        stages.into_iter().try_for_each(|stage| stage.join().map_err(|_| "a stage panicked")?)
    })
}

fn produce(next: &Place) -> Result<(), Failure> {
    let mut worker = Worker::new()?;
    let mut output = Output::new(&mut worker, next)?;
    for number in 0..FRAMES {
        output.send(&mut worker, number, |frame| frame.fill(number as u8))?;
    }
    output.finish(&mut worker)
}

fn invert(here: &Place, next: &Place) -> Result<(), Failure> {
    let mut worker = Worker::new()?;
    worker.listen(here)?;
    let mut output = Output::new(&mut worker, next)?;
    for number in 0..FRAMES {
        let input = borrow(&mut worker, number)?;
        // SAFETY: the sender is this same program, which leaves a frame alone until its send completes.
        let input = unsafe { input.as_slice() };
        output.send(&mut worker, number, |frame| {
            frame.iter_mut().zip(input).for_each(|(out, byte)| *out = !byte)
        })?;
    }
    output.finish(&mut worker)
}

fn sum(here: &Place) -> Result<(), Failure> {
    let mut worker = Worker::new()?;
    worker.listen(here)?;
    let (mut total, mut in_place) = (0, 0);
    for number in 0..FRAMES {
        let frame = borrow(&mut worker, number)?;
        let mut last = [0];
        frame.read_at(FRAME - 1, &mut last);
        total += u64::from(!last[0]);
        in_place += u64::from(frame.is_in_place());
    }
    println!("{in_place} frames were read in place, and their last bytes add up to {total}");
    Ok(())
}

fn borrow(worker: &mut Worker, number: u64) -> Result<Loan, Failure> {
    let receive = worker.post_recv_loan(Selector::tag(number), FRAME);
    let frame = worker.wait(receive, TIMEOUT).ok_or("a frame did not come")?;
    frame.result()?;
    Ok(frame.loan)
}

/// The way to the next stage.
struct Output {
    next: Peer,
    sends: [Option<Op<Sent>>; DEPTH],
}

impl Output {
    fn new(worker: &mut Worker, next: &Place) -> Result<Self, Failure> {
        Ok(Self { next: worker.dial(next, TIMEOUT)?, sends: [None; DEPTH] })
    }

    fn send(
        &mut self,
        worker: &mut Worker,
        number: u64,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Failure> {
        let turn = &mut self.sends[number as usize % DEPTH];
        let mut frame = match turn {
            // A send completes when the next stage has dropped its loan.
            Some(send) => {
                let sent = worker.wait(*send, TIMEOUT).ok_or("the next stage is stuck")?;
                sent.result()?;
                sent.buffer
            }
            None => worker.alloc(FRAME)?,
        };
        write(&mut frame);
        *turn = Some(worker.post_send(self.next, number, frame));
        Ok(())
    }

    fn finish(self, worker: &mut Worker) -> Result<(), Failure> {
        worker.close(self.next, TIMEOUT)?;
        Ok(())
    }
}
