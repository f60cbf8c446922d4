//! A flush or close of several peers is one operation, which completes when the last of its parts has.

use std::time::Duration;

use slab::Slab;

use super::answers::Answering;
use crate::proto::{Cause, CloseReport, Error, OpKind, Peer, ops::Ops};

#[derive(Clone, Copy)]
pub struct GroupId(usize);

impl From<GroupId> for u64 {
    fn from(id: GroupId) -> Self {
        id.0 as u64
    }
}

struct Group {
    /// It is `None` once cancelled.
    op: Option<u32>,
    parts: usize,
    report: CloseReport,
    first_shortfall: Option<(Peer, Cause)>,
}

#[derive(Default)]
pub struct Groups {
    table: Slab<Group>,
    pub(super) answering: Vec<Answering>,
}

impl Groups {
    /// A group for `op` with one part, which stands for adding the others.
    pub fn begin(&mut self, op: u32) -> GroupId {
        GroupId(self.table.insert(Group {
            op: Some(op),
            parts: 1,
            report: CloseReport::default(),
            first_shortfall: None,
        }))
    }

    /// When a close next has to look whether its answers have left.
    pub fn next_look(&self) -> Option<Duration> {
        self.answering.iter().map(|wait| wait.next_look).min()
    }

    pub fn add_part(&mut self, id: GroupId) {
        self.table[id.0].parts += 1;
    }

    /// Parts the group from its operation, which has been cancelled.
    pub fn orphan(&mut self, id: u64) {
        self.table[id as usize].op = None;
    }

    pub fn end_part<B>(
        &mut self,
        id: GroupId,
        ops: &mut Ops<B>,
        report: CloseReport,
        shortfall: Option<(Peer, Cause)>,
    ) {
        let group = &mut self.table[id.0];
        group.report += report;
        group.first_shortfall = group.first_shortfall.or(shortfall);
        group.parts -= 1;
        if group.parts > 0 {
            return;
        }
        let Group { op: Some(index), report, first_shortfall, .. } = self.table.remove(id.0) else {
            return;
        };
        let op = ops.at(index);
        op.detail = report.delivered;
        let error = first_shortfall.map(|(peer, cause)| match op.kind {
            OpKind::Close => Error::Undelivered { report, peer, cause },
            _ => Error::ended(peer, cause),
        });
        ops.complete(index, error.map_or(Ok(()), Err));
    }
}
