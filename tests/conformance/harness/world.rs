//! A script's view of its ranks.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use drainline::{Address, Builder, Peer, TransportKind, Worker, mlx5::Retries};
use rustix::process::{Pid, Signal, getpid, kill_process, set_parent_process_death_signal};

use super::{Case, Row, board::Board, launch::Part};

pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;

pub struct World {
    pub transport: TransportKind,
    /// The settings of the ranks' workers, for making more.
    pub builder: Builder,
    pub seed: u64,
    /// This process's rank.
    pub rank: usize,
    board: Board,
    worker: Option<Worker>,
    /// This process's handle for each rank.
    peers: Vec<Peer>,
    /// How many turns the script has had so far.
    turn: u64,
    /// How many processes take part in a step for all.
    processes: u64,
    polling: bool,
}

impl World {
    pub(super) fn play(row: &Row, case: &Case, part: &Part) {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        // A silent peer is then dead in half a second, or on `ud`, where one that is merely slow is silent too, in five.
        let retries = Retries { timeout: 14, ..Retries::default() };
        let builder = (case.settings)(
            Worker::builder()
                .transports([row.transport])
                .retries(retries)
                .ud_timeout(Duration::from_secs(5)),
        );
        let worker = builder.build().unwrap_or_else(|error| panic!("{error}"));
        let board = Board::attach(std::io::stdin());
        let seat = &board.seats[part.rank];
        seat.process.store(getpid().as_raw_pid(), SeqCst);
        seat.address
            .iter()
            .zip(worker.address().as_bytes())
            .for_each(|(place, &byte)| place.store(byte, SeqCst));

        let processes =
            if row.transport == TransportKind::Loopback { 1 } else { case.ranks as u64 };
        let (transport, seed, rank) = (row.transport, part.seed, part.rank);
        let mut world = Self {
            transport,
            builder,
            seed,
            rank,
            board,
            worker: Some(worker),
            peers: Vec::new(),
            turn: 0,
            processes,
            polling: false,
        };
        world.all(|_, _| ());
        world.await_turn();
        let addresses: Vec<_> = (0..case.ranks).map(|rank| world.address(rank)).collect();
        world.peers = addresses
            .iter()
            .map(|address| world.worker.as_mut().unwrap().connect(address).unwrap())
            .collect();
        world.polling = true;

        (case.script)(&mut world);
        world.await_turn();
        // A script says what it expects of closing. What is left over need not be waited for.
        let _ = world.worker.as_mut().map(|worker| worker.close_all(Duration::ZERO));
    }

    pub fn address(&self, rank: usize) -> Address {
        let seat =
            &self.board.seats[if self.transport == TransportKind::Loopback { 0 } else { rank }];
        Address::from_bytes(&seat.address.each_ref().map(|byte| byte.load(SeqCst))).unwrap()
    }

    /// A step of `rank`, which is given its worker and its handle for each rank. In other processes the result is `None`.
    pub fn on<T>(
        &mut self,
        rank: usize,
        step: impl FnOnce(&mut Worker, &[Peer]) -> T,
    ) -> Option<T> {
        let result = self.plays(rank).then(|| self.take_turn(step));
        self.turn += 1;
        result
    }

    /// A step that every process takes at the same time.
    pub fn all<T>(&mut self, step: impl FnOnce(&mut Worker, &[Peer]) -> T) -> T {
        let result = self.take_turn(step);
        self.turn += self.processes;
        result
    }

    /// As [`all`](Self::all), but the process of `rank` is killed `delay` into the step.
    pub fn all_while_killing(
        &mut self,
        rank: usize,
        delay: Duration,
        step: impl FnOnce(&mut Worker, &[Peer]),
    ) {
        if self.plays(rank) {
            self.await_turn();
            self.board.seats[rank].leaving.store(true, SeqCst);
            let killer = std::thread::spawn(move || {
                std::thread::sleep(delay);
                signal_self(Signal::KILL);
            });
            step(self.worker.as_mut().unwrap(), &self.peers);
            killer.join().unwrap();
        } else {
            self.all(step);
        }
        self.processes -= 1;
    }

    /// A last step for all, after which each process exits without waiting for the others.
    pub fn finish_alone(&mut self, step: impl FnOnce(&mut Worker, &[Peer])) -> ! {
        self.all(step);
        drop(self.worker.take());
        std::process::exit(0)
    }

    /// Tells every process a number that a step of `rank` came up with.
    pub fn share(&mut self, rank: usize, number: Option<u64>) -> u64 {
        if let Some(number) = number.filter(|_| self.plays(rank)) {
            self.board.shared.store(number, SeqCst);
        }
        self.all(|_, _| ());
        self.await_turn();
        let number = self.board.shared.load(SeqCst);
        self.all(|_, _| ());
        number
    }

    /// Whether `rank` polls its worker between its steps, as it does at first.
    pub fn set_polling(&mut self, rank: usize, polling: bool) {
        if self.on(rank, |_, _| ()).is_some() {
            self.polling = polling;
        }
    }

    /// Has `a` and `b` exchange a message, so that their connection is made.
    pub fn introduce(&mut self, a: usize, b: usize) {
        const HELLO: u64 = u64::MAX - 1;
        for (from, to) in [(a, b), (b, a)] {
            self.on(from, |w, peers| w.send(peers[to], HELLO, &[], super::LONG).unwrap());
            self.on(to, |w, _| w.recv(HELLO, &mut [], super::LONG).unwrap());
        }
    }

    /// Kills the process of `rank`.
    pub fn kill(&mut self, rank: usize) {
        self.leave(rank, |_| signal_self(Signal::KILL));
    }

    /// Has `rank` drop its worker and exit.
    pub fn exit(&mut self, rank: usize) {
        self.leave(rank, drop);
    }

    fn leave(&mut self, rank: usize, last_act: impl FnOnce(Worker)) {
        if self.plays(rank) {
            self.await_turn();
            self.board.seats[rank].leaving.store(true, SeqCst);
            last_act(self.worker.take().unwrap());
            std::process::exit(0);
        }
        self.turn += 1;
        self.processes -= 1;
    }

    /// Stops the process of `rank` until [`resume`](Self::resume).
    pub fn stop(&mut self, rank: usize) {
        if self.plays(rank) {
            self.await_turn();
            self.board.seats[rank].stopping.store(true, SeqCst);
            signal_self(Signal::STOP);
        }
        self.turn += 1;
    }

    /// Has `by` continue the process of `rank`.
    pub fn resume(&mut self, rank: usize, by: usize) {
        let process = self.process(rank);
        self.on(by, |_, _| kill_process(process, Signal::CONT).unwrap());
    }

    pub fn process(&self, rank: usize) -> Pid {
        Pid::from_raw(self.board.seats[rank].process.load(SeqCst)).unwrap()
    }

    fn plays(&self, rank: usize) -> bool {
        self.rank == rank || self.transport == TransportKind::Loopback
    }

    fn take_turn<T>(&mut self, step: impl FnOnce(&mut Worker, &[Peer]) -> T) -> T {
        self.await_turn();
        let result = step(self.worker.as_mut().unwrap(), &self.peers);
        self.board.turns.fetch_add(1, SeqCst);
        result
    }

    fn await_turn(&mut self) {
        while self.board.turns.load(SeqCst) < self.turn {
            if let Some(worker) = self.worker.as_mut().filter(|_| self.polling) {
                (0..100).for_each(|_| worker.progress());
            }
            std::thread::sleep(Duration::from_micros(10 * self.processes));
        }
    }
}

fn signal_self(signal: Signal) {
    kill_process(getpid(), signal).unwrap();
}
