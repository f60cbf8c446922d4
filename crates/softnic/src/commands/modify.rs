//! A QP's transitions, each with the attributes that the kernel demands and permits.

use nix::errno::Errno;

use super::abi::{ModifyRequest, QueryQpResponse};
use super::context::MAX_READS;
use super::{Call, Outcome};
use crate::address::mtu_code;
use crate::device::{Attributes, Device, Qp, State};
use crate::rule::Breach;
use crate::wqe::Transport;
use crate::{Link, Rule};

macro_rules! mask_bits {
    ($($name:ident = $bit:literal),* $(,)?) => {
        $(const $name: u32 = 1 << $bit;)*
        const NAMES: &[(u32, &str)] = &[$(($name, stringify!($name))),*];
    };
}

mask_bits! {
    STATE = 0, CUR_STATE = 1, EN_SQD_ASYNC_NOTIFY = 2, ACCESS_FLAGS = 3, PKEY_INDEX = 4, PORT = 5,
    QKEY = 6, AV = 7, PATH_MTU = 8, TIMEOUT = 9, RETRY_CNT = 10, RNR_RETRY = 11, RQ_PSN = 12,
    MAX_QP_RD_ATOMIC = 13, ALT_PATH = 14, MIN_RNR_TIMER = 15, SQ_PSN = 16, MAX_DEST_RD_ATOMIC = 17,
    PATH_MIG_STATE = 18, CAP = 19, DEST_QPN = 20,
}

fn names(mask: u32) -> String {
    let names: Vec<_> =
        NAMES.iter().filter(|(bit, _)| mask & bit != 0).map(|(_, name)| *name).collect();
    format!("{mask:#x} ({})", names.join(", "))
}

/// The attributes that a transition requires and those that it may have, if it exists.
fn masks(transport: Transport, from: State, to: State) -> Option<(u32, u32)> {
    use State::{Error, Init, Reset, Rtr, Rts};
    use Transport::{Dci, Dct, Rc, Ud, XrcInitiator, XrcTarget};
    const PLACE: u32 = PKEY_INDEX | PORT;
    const RELIABLE: u32 = TIMEOUT | RETRY_CNT | RNR_RETRY | SQ_PSN | MAX_QP_RD_ATOMIC;
    const RC_LIVE: u32 = CUR_STATE | ACCESS_FLAGS | ALT_PATH | MIN_RNR_TIMER | PATH_MIG_STATE;
    Some(match (transport, from, to) {
        (Rc | Dct | XrcInitiator | XrcTarget, Reset, Init) => (PLACE | ACCESS_FLAGS, 0),
        (Dct, Init, Rtr) => (AV | PATH_MTU | MIN_RNR_TIMER, 0),
        (Dct, ..) | (_, Reset, Error) => return None,
        (_, _, Reset | Error) => (0, 0),
        (Rc | XrcInitiator | XrcTarget, Init, Init) => (0, PLACE | ACCESS_FLAGS),
        (Rc | XrcTarget, Init, Rtr) => (
            AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            ALT_PATH | ACCESS_FLAGS | PKEY_INDEX,
        ),
        (Rc | XrcInitiator, Rtr, Rts) => (RELIABLE, RC_LIVE),
        (Rc | XrcInitiator | XrcTarget, Rts, Rts) => (0, RC_LIVE),
        (XrcInitiator, Init, Rtr) => {
            (AV | PATH_MTU | DEST_QPN | RQ_PSN, ALT_PATH | ACCESS_FLAGS | PKEY_INDEX)
        }

        (XrcTarget, Rtr, Rts) => (TIMEOUT | SQ_PSN, RC_LIVE),
        (Ud, Reset, Init) => (PLACE | QKEY, 0),
        (Ud, Init, Init) => (0, PLACE | QKEY),
        (Ud, Init, Rtr) => (0, PKEY_INDEX | QKEY),
        (Ud, Rtr, Rts) => (SQ_PSN, CUR_STATE | QKEY),
        (Ud, Rts, Rts) => (0, CUR_STATE | QKEY),
        (Dci, Reset, Init) => (PLACE, 0),
        (Dci, Init, Init) => (0, PLACE),
        (Dci, Init, Rtr) => (PATH_MTU, PKEY_INDEX | AV),
        (Dci, Rtr, Rts) => (RELIABLE, MIN_RNR_TIMER),
        (Dci, Rts, Rts) => (0, MIN_RNR_TIMER),
        _ => return None,
    })
}

/// The state that a request leads to, if it is a lawful one.
fn check(qp: &Qp, request: &ModifyRequest, link: Link) -> Result<State, Breach> {
    let (from, mask) = (qp.state, request.mask);
    let to = if mask & STATE == 0 { Some(from) } else { State::from_repr(request.state) };
    let Some((to, (required, optional))) =
        to.and_then(|to| Some((to, masks(qp.transport, from, to)?)))
    else {
        let to = to.map_or_else(|| format!("state {}", request.state), |to| format!("{to:?}"));
        return Err((Rule::QpState, format!("there is no transition from {from:?} to {to}")));
    };
    let refuse = |why: String| Err((Rule::QpAttributes, format!("{from:?} to {to:?} {why}")));
    match (required & !mask, mask & !(required | optional | STATE)) {
        (0, 0) => {}
        (0, surplus) => return refuse(format!("does not take {}", names(surplus))),
        (missing, _) => return refuse(format!("lacks {}", names(missing))),
    }
    for (bit, valid) in [
        (PORT, request.port == 1),
        (AV, request.destination.port == 1),
        (PKEY_INDEX, request.pkey_index == 0),
        (PATH_MTU, (1..=mtu_code(link)).contains(&request.mtu)),
        (TIMEOUT, request.timeout < 32),
        (MIN_RNR_TIMER, request.rnr_timer < 32),
        (RETRY_CNT, request.retries < 8),
        (RNR_RETRY, request.rnr_retries < 8),
        (MAX_QP_RD_ATOMIC, request.reads_out <= MAX_READS),
        (MAX_DEST_RD_ATOMIC, request.reads_in <= MAX_READS),
    ] {
        if mask & bit != 0 && !valid {
            return refuse(format!("has an impossible value for {}", names(bit)));
        }
    }
    Ok(to)
}

fn apply(attributes: &mut Attributes, request: &ModifyRequest) {
    macro_rules! copy {
        ($($bit:ident => $field:ident $(& $width:literal)?),*) => {
            $(if request.mask & $bit != 0 { attributes.$field = request.$field $(& $width)? })*
        };
    }
    copy!(
        ACCESS_FLAGS => access, QKEY => qkey, PATH_MTU => mtu, DEST_QPN => peer & 0xff_ffff,
        SQ_PSN => send_psn & 0xff_ffff, RQ_PSN => receive_psn & 0xff_ffff, TIMEOUT => timeout,
        RETRY_CNT => retries, RNR_RETRY => rnr_retries, MIN_RNR_TIMER => rnr_timer,
        MAX_QP_RD_ATOMIC => reads_out, MAX_DEST_RD_ATOMIC => reads_in
    );
    if request.mask & AV != 0 {
        attributes.path = request.destination.into();
    }
}

impl Device {
    pub(super) fn modify_qp(&mut self, call: &Call) -> Outcome {
        let mut request: ModifyRequest = call.core();
        let (qpn, link, owner) = (request.qpn, self.options.link, call.owner);
        let qp = call.own(self.qps.get(&qpn), |qp| qp.owner)?;
        let transport = qp.transport;
        // The kernel drops what belongs to the other half of an XRC connection.
        request.mask &= !match transport {
            Transport::XrcInitiator => MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            Transport::XrcTarget => MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY,
            _ => 0,
        };
        let state = check(qp, &request, link).map_err(|(rule, why)| {
            self.log.violate(owner.memory, rule, format!("{transport:?} QP {qpn:#x}: {why}"));
            Errno::EINVAL
        })?;
        if request.mask & AV != 0 {
            let path = request.destination.into();
            self.check_path(call, path)?;
            // On RoCE the kernel looks up a connected peer's MAC now.
            if link == Link::Roce && transport.is_connected() {
                path.destination(link, owner.host).ok_or(Errno::EHOSTUNREACH)?;
            }
        }
        self.log.trace(owner.memory, format_args!("modify qp={qpn:#x} {state:?}"));
        match state {
            State::Reset => self.reset(qpn),
            State::Error => self.fail(qpn),
            _ => {
                let qp = self.qps.get_mut(&qpn).ok_or(Errno::EINVAL)?;
                qp.state = state;
                apply(&mut qp.attributes, &request);
            }
        }
        // The driver part is its own length and the number of a DCT.
        call.respond((), [8, qpn])
    }

    pub(super) fn query_qp(&mut self, call: &Call) -> Outcome {
        let qp = call.own(self.qps.get(&call.core()), |qp| qp.owner)?;
        let (state, held) = (qp.state as u8, qp.attributes);
        let Attributes { access, qkey, mtu, peer, send_psn, receive_psn, timeout, retries, .. } =
            held;
        let Attributes { rnr_retries, rnr_timer, reads_out, reads_in, .. } = held;
        let response = QueryQpResponse {
            destination: held.path.into(),
            state,
            current_state: state,
            port: 1,
            access,
            qkey,
            mtu,
            peer,
            send_psn,
            receive_psn,
            timeout,
            retries,
            rnr_retries,
            rnr_timer,
            reads_out,
            reads_in,
            ..Default::default()
        };
        call.respond(response, ())
    }
}
