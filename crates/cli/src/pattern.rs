//! Writes and checks payloads.
//!
//! Each sender numbers its messages. The first word of a payload is that number, and the rest follows from the
//! number and the offset, so a misplaced or stale piece shows at once. Receives may finish out of order, so
//! the numbers themselves are checked by their sum, which shows a message that was lost, repeated or never written.

use anyhow::{Result, anyhow, ensure};

use crate::job::Payload;

const WORD: usize = 8;
const LINE: usize = 64;

/// The word at `offset` of message `number`.
#[inline(always)]
fn word(number: u64, offset: usize) -> [u8; WORD] {
    number.wrapping_add((offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)).to_le_bytes()
}

/// As [`word`], with every byte past the first word differing from one message to the next.
#[inline(always)]
fn dense(number: u64, offset: usize) -> [u8; WORD] {
    word(if offset == 0 { number } else { number.wrapping_mul(0x0101_0101_0101_0101) }, offset)
}

/// Makes `bytes` the payload of message `number`.
#[inline(always)]
pub fn fill(payload: Payload, number: u64, bytes: &mut [u8]) {
    match (payload, bytes.first_chunk_mut()) {
        (Payload::Resent, _) => {}
        (Payload::Fresh, Some(first)) => {
            *first = word(number, 0);
            if bytes.len() >= 2 * WORD {
                // A buffer need not start on a line, so its end may lie in one line more.
                let last = bytes.len() - WORD;
                let mut offset = LINE;
                while offset + WORD <= last {
                    bytes[offset..offset + WORD].copy_from_slice(&word(number, offset));
                    offset += LINE;
                }
                bytes[last..].copy_from_slice(&word(number, last));
            }
        }
        _ => fill_all(number, bytes),
    }
}

fn fill_all(number: u64, bytes: &mut [u8]) {
    let (words, rest) = bytes.as_chunks_mut();
    for (index, place) in words.iter_mut().enumerate() {
        *place = dense(number, index * WORD);
    }
    rest.copy_from_slice(&dense(number, words.len() * WORD)[..rest.len()]);
}

/// Checks the messages that one rank receives in one run.
pub struct Checker {
    payload: Payload,
    size: usize,
    sum: u64,
}

impl Checker {
    pub fn new(payload: Payload, size: usize) -> Self {
        Self { payload, size, sum: 0 }
    }

    #[inline(always)]
    pub fn check(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.size {
            return Err(wrong_length(bytes.len(), self.size));
        }
        let number = match (self.payload, bytes.first_chunk()) {
            (Payload::Resent, _) => return Ok(()),
            (Payload::Fresh, Some(&first)) => {
                let number = u64::from_le_bytes(first);
                if bytes.len() >= 2 * WORD {
                    let last = bytes.len() - WORD;
                    let mut offset = LINE;
                    while offset + WORD <= last {
                        if bytes[offset..offset + WORD] != word(number, offset) {
                            return Err(corrupt(number, offset));
                        }
                        offset += LINE;
                    }
                    if bytes[last..] != word(number, last) {
                        return Err(corrupt(number, last));
                    }
                }
                number
            }
            _ => check_all(bytes)?,
        };
        self.sum = self.sum.wrapping_add(number);
        Ok(())
    }

    /// Checks that `bytes` are the payload of message `number`, and leaves it out of the sum.
    #[inline(always)]
    pub fn check_is(&self, number: u64, bytes: &[u8]) -> Result<()> {
        let mut alone = Self::new(self.payload, self.size);
        alone.check(bytes)?;
        alone.check_sum(number)
    }

    /// Checks that what came was messages 1 to `each` of every one of `senders`.
    pub fn finish(&self, senders: usize, each: u64) -> Result<()> {
        let sum = (u128::from(each) * u128::from(each + 1) / 2) as u64;
        self.check_sum(sum.wrapping_mul(senders as u64))
    }

    #[inline(always)]
    fn check_sum(&self, sum: u64) -> Result<()> {
        let difference = self.sum ^ sum;
        // A payload shorter than a word holds only the low bytes of its number.
        let agreed = difference.trailing_zeros() as usize >= 8 * self.size.min(WORD);
        ensure!(
            agreed || self.payload == Payload::Resent,
            "a payload was wrong: a message was lost, repeated or left unwritten"
        );
        Ok(())
    }
}

fn check_all(bytes: &[u8]) -> Result<u64> {
    let mut first = [0; WORD];
    let known = bytes.len().min(WORD);
    first[..known].copy_from_slice(&bytes[..known]);
    let number = u64::from_le_bytes(first);
    let (words, rest) = bytes.as_chunks();
    let end = words.len() * WORD;
    let wrong =
        words.iter().enumerate().position(|(index, &got)| got != dense(number, index * WORD));
    match wrong {
        Some(index) => Err(corrupt(number, index * WORD)),
        None if *rest != dense(number, end)[..rest.len()] => Err(corrupt(number, end)),
        None => Ok(number),
    }
}

#[cold]
fn wrong_length(got: usize, sent: usize) -> anyhow::Error {
    anyhow!("a payload was wrong: {got} bytes arrived where {sent} were sent")
}

#[cold]
fn corrupt(number: u64, offset: usize) -> anyhow::Error {
    anyhow!("a payload was wrong: message {number} differs in the word at byte {offset}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(payload: Payload, messages: &[Vec<u8>]) -> bool {
        let mut checker = Checker::new(payload, messages[0].len());
        messages.iter().all(|bytes| checker.check(bytes).is_ok())
            && checker.finish(1, messages.len() as u64).is_ok()
    }

    fn message(payload: Payload, number: u64, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        fill(payload, number, &mut bytes);
        bytes
    }

    #[test]
    fn intact_messages_pass_in_any_order() {
        for payload in [Payload::Fresh, Payload::Resent, Payload::Verified] {
            for size in 0..200 {
                let messages: Vec<_> = (1..=300).rev().map(|n| message(payload, n, size)).collect();
                assert!(accepts(payload, &messages), "{payload} {size}");
            }
        }
    }

    #[test]
    fn verifying_notices_any_wrong_byte() {
        for size in 1..100 {
            for offset in 0..size {
                let mut bytes = message(Payload::Verified, 1, size);
                bytes[offset] ^= 0x10;
                assert!(!accepts(Payload::Verified, &[bytes]), "byte {offset} of {size}");
            }
        }
    }

    #[test]
    fn a_stale_cache_line_in_a_fresh_payload_is_noticed() {
        for start in (0..1000).step_by(LINE) {
            let line = start..(start + LINE).min(1000);
            let [first, mut second] = [1, 2].map(|number| message(Payload::Fresh, number, 1000));
            second[line.clone()].copy_from_slice(&first[line]);
            assert!(!accepts(Payload::Fresh, &[first, second]), "the line at {start}");
        }
    }

    #[test]
    fn an_intact_payload_of_another_message_is_noticed() {
        for size in [1, 8, 100] {
            let (checker, bytes) =
                (Checker::new(Payload::Fresh, size), message(Payload::Fresh, 5, size));
            assert!(checker.check_is(5, &bytes).is_ok() && checker.check_is(6, &bytes).is_err());
        }
    }

    #[test]
    fn a_repeated_or_short_message_is_noticed() {
        let first = message(Payload::Fresh, 1, 8);
        assert!(!accepts(Payload::Fresh, &[first.clone(), first]));
        assert!(!accepts(Payload::Resent, &[vec![0; 8], vec![0; 7]]));
    }
}
