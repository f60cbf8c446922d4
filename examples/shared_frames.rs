//! Frames stay in one window from the first stage to the last, and only their numbers travel. Each stage changes a frame
//! where it lies, so nothing is ever copied.
//!
//! Run it with `cargo run --example shared_frames`.

use std::{error::Error, slice, thread, time::Duration};

use drainline::{Address, Selector, WindowKey, Windows, Worker};

type Failure = Box<dyn Error + Send + Sync>;

const FRAME: usize = 4 << 20;
const FRAMES: u64 = 50;
/// How many frames can be under way at once. Frame `n` lies in slot `n % SLOTS`.
const SLOTS: u64 = 4;
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<(), Failure> {
    let window = Windows::new().allocate(SLOTS as usize * FRAME)?;
    let mut owner = Worker::new()?;
    let (home, key) = (owner.address(), window.key());

    // Between processes, the addresses and the key would be passed by any means.
    let start = |next: Address, work: fn(&mut [u8])| {
        let (tell, address) = std::sync::mpsc::channel();
        let thread = thread::spawn(move || {
            let worker = Worker::new()?;
            tell.send(worker.address())?;
            stage(worker, &home, &key, &next, work)
        });
        address.recv().map(|address| (address, thread))
    };
    let (doubler, doubling) = start(home, |frame| frame.iter_mut().for_each(|byte| *byte *= 2))?;
    let (adder, adding) = start(doubler, |frame| frame.iter_mut().for_each(|byte| *byte += 1))?;

    let (first, mut total) = (owner.connect(&adder)?, 0);
    for number in 0..FRAMES + SLOTS {
        // A slot is ours again when the frame that was in it has been round every stage.
        if let Some(finished) = number.checked_sub(SLOTS) {
            owner.recv(finished, &mut [], TIMEOUT)?;
            let mut last = [0];
            window.read_at((offset_of(finished) + FRAME - 1) as u64, &mut last)?;
            total += u64::from(last[0]);
        }
        if number < FRAMES {
            // SAFETY: the slot lies in the window, and no stage touches it until it has the frame's number.
            unsafe { window.as_ptr().add(offset_of(number)).write_bytes(number as u8, FRAME) };
            owner.send(first, number, &[], TIMEOUT)?;
        }
    }
    for stage in [adding, doubling] {
        stage.join().map_err(|_| "a stage panicked")??;
    }
    println!("{FRAMES} frames passed two stages in place, and their last bytes add up to {total}");
    Ok(())
}

fn offset_of(number: u64) -> usize {
    (number % SLOTS) as usize * FRAME
}

fn stage(
    mut worker: Worker,
    owner: &Address,
    key: &WindowKey,
    next: &Address,
    work: fn(&mut [u8]),
) -> Result<(), Failure> {
    let (owner, next) = (worker.connect(owner)?, worker.connect(next)?);
    let window = worker.open_window(owner, key)?;
    let start = window.mapping().ok_or("the window cannot be mapped in this process")?;
    for _ in 0..FRAMES {
        let number = worker.recv(Selector::ANY, &mut [], TIMEOUT)?.tag;
        // SAFETY: the slot lies in the window, and belongs to whichever stage has the frame's number.
        work(unsafe { slice::from_raw_parts_mut(start.add(offset_of(number)).as_ptr(), FRAME) });
        // The next stage sees all that this one stored before it sent.
        worker.send(next, number, &[], TIMEOUT)?;
    }
    worker.close(next, TIMEOUT)?;
    Ok(())
}
