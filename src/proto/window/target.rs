//! The side that answers. A request takes effect as it arrives, and only its answer ever waits.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::{
    Denial, Host, MOST_UNANSWERED, Place, Traffic, read_off,
    wire::{self, Located, Request},
};
use crate::proto::{
    Engine, Header, Payload, PeerIndex, Piece, Transport, Urgency, Violation,
    wire::kind::{WINDOW_ANSWER, WINDOW_MORE},
};

/// An answer that has not left. While its last verdict allows, it can take in the next request.
#[derive(Default)]
struct Answer {
    number: u64,
    /// Its bytes are the first `len`. The rest is kept, so that a get has nothing to clear.
    room: Vec<u8>,
    len: usize,
}

impl Answer {
    fn can_take(&self, request: Request, longest: usize) -> bool {
        self.room[0] == wire::emit_verdict(Ok(())) && self.len + request.result_len() <= longest
    }
}

#[derive(Default)]
pub(super) struct Target {
    /// That of the last request.
    window: u64,
    requests: u64,
    /// How many of those have had their answers pushed.
    answered: u64,
    answers: VecDeque<Answer>,
    /// The memory of answers that have gone.
    spare: Vec<Answer>,
}

impl Target {
    #[inline(always)]
    pub fn handle_request<B: Payload>(
        &mut self,
        host: Option<&dyn Host<B>>,
        header: Header,
        mut body: B::Piece<'_>,
        longest_answer: usize,
    ) -> Result<(), Violation> {
        let (request, offset) = if header.kind == WINDOW_MORE {
            (Request::Put, header.word)
        } else {
            self.window = header.word;
            Request::parse(&read_off(&mut body)?)?
        };
        if request.result_len() >= longest_answer {
            return Err(Violation::BadFrame);
        }
        if self.requests - self.answered >= MOST_UNANSWERED {
            return Err(Violation::Overdrawn);
        }
        if !self.answers.back().is_some_and(|answer| answer.can_take(request, longest_answer)) {
            self.answers.push_back(Answer { len: 1, ..self.spare.pop().unwrap_or_default() });
        }
        let answer = self.answers.back_mut().expect("there is one now");
        let end = answer.len + request.result_len();
        if answer.room.len() < end {
            answer.room.resize(end, 0);
        }
        let (place, result) =
            (Place { window: self.window, offset }, &mut answer.room[answer.len..end]);
        let verdict = host.ok_or(Denial::Revoked).and_then(|host| match request {
            Request::Put => host.write(place, body),
            Request::Get(_) => host.read(place, result),
            Request::Update(update) => {
                host.update(place, update).map(|old| result.copy_from_slice(&old.to_le_bytes()))
            }
            Request::Locate => {
                result.copy_from_slice(Located::from(host.locate(place.window)).as_bytes());
                Ok(())
            }
        });
        if verdict.is_ok() {
            answer.len = end;
        }
        (answer.number, answer.room[0]) = (self.requests, wire::emit_verdict(verdict));
        self.requests += 1;
        Ok(())
    }
}

impl<T: Transport> Engine<T> {
    /// Returns false if the link has to be tried again.
    #[inline(never)]
    pub(super) fn send_answers(&mut self, index: PeerIndex) -> bool {
        let record = &self.state.peers[index];
        let Some(Traffic { target, .. }) =
            Traffic::find(&mut self.state.windows.by_peer, record.handle)
        else {
            return true;
        };
        let Some(route) = record.reply_route().filter(|_| !record.inbound.down) else {
            (target.answers, target.spare) = Default::default();
            return true;
        };
        while let Some(answer) = target.answers.pop_front_if(|answer| {
            let header = Header { kind: WINDOW_ANSWER, word: answer.number };
            self.transport.push(
                route.link,
                header,
                Piece::of(&answer.room[..answer.len]),
                Urgency::Data,
            )
        }) {
            target.answered = answer.number + 1;
            target.spare.push(answer);
        }
        target.answers.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Memory;

    fn ask_for(target: &mut Target, len: usize) -> Result<(), Violation> {
        let (header, get) = (Header { kind: wire::KINDS[0], word: 1 }, Request::Get(len).emit(0));
        target.handle_request::<Memory>(None, header, get.as_bytes().into(), wire::LONGEST)
    }

    #[test]
    fn a_peer_that_asks_without_reading_its_answers_breaks_the_protocol() {
        let mut target = Target::default();
        (0..MOST_UNANSWERED).for_each(|_| assert_eq!(ask_for(&mut target, wire::CHUNK), Ok(())));
        assert_eq!(ask_for(&mut target, wire::CHUNK), Err(Violation::Overdrawn));
    }

    #[test]
    fn a_get_whose_answer_would_not_fit_the_link_is_refused() {
        let mut target = Target::default();
        assert_eq!(ask_for(&mut target, wire::LONGEST - 1), Ok(()));
        assert_eq!(ask_for(&mut target, wire::LONGEST), Err(Violation::BadFrame));
    }
}
