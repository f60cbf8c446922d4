//! The control path: what the kernel's uverbs and mlx5 drivers do with a `write` to the device.

mod abi;
mod context;
mod modify;
mod queues;
mod xrc;

use bytemuck::Pod;
use nix::errno::Errno;
use softnic_wire::Reply;

use self::abi::{ExtendedHeader, Header};
use crate::device::{Context, Device, Owner};

pub use context::pages_size;

const EXTENDED: u32 = 1 << 31;

type Outcome = Result<Reply, Errno>;

#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(u32)]
enum Command {
    GetContext = 0,
    QueryDevice = 1,
    QueryPort = 2,
    AllocatePd = 3,
    DeallocatePd = 4,
    CreateAh = 5,
    DestroyAh = 8,
    Register = 9,
    Deregister = 13,
    CreateChannel = 17,
    CreateCq = 18,
    DestroyCq = 20,
    CreateQp = 24,
    QueryQp = 25,
    ModifyQp = 26,
    DestroyQp = 27,
    CreateSrq = 32,
    QuerySrq = 34,
    DestroySrq = 35,
    OpenXrcDomain = 37,
    CloseXrcDomain = 38,
    CreateXrcSrq = 39,
}

/// One command. Its request and its response each have a core part, then a driver part.
struct Call<'a> {
    owner: Owner,
    pipe: Option<i32>,
    body: &'a [u8],
    response: u64,
    room: usize,
    /// The sizes of the two core parts, which only an extended command states.
    core_sizes: Option<(usize, usize)>,
}

/// Reads a `T`, with zeros for the fields that an older library does not send.
fn read<T: Pod>(bytes: &[u8], at: usize) -> T {
    let mut value = T::zeroed();
    let given = bytes.get(at..).unwrap_or_default();
    let length = given.len().min(size_of::<T>());
    bytemuck::bytes_of_mut(&mut value)[..length].copy_from_slice(&given[..length]);
    value
}

impl<'a> Call<'a> {
    fn parse(owner: Owner, bytes: &'a [u8], pipe: Option<i32>) -> Result<(Command, Self), Errno> {
        use Command::{CloseXrcDomain, DeallocatePd, Deregister, DestroyAh, ModifyQp};
        let header: Header = read(bytes, 0);
        let command = Command::from_repr(header.command & !EXTENDED).ok_or(Errno::EOPNOTSUPP)?;
        let (words_in, words_out) = (usize::from(header.in_words), usize::from(header.out_words));
        let (start, response, room, core_sizes) = if header.command & EXTENDED != 0 {
            let extended: ExtendedHeader = read(bytes, 8);
            let room = (words_out + usize::from(extended.driver_out_words)) * 8;
            (24, extended.response, room, Some((words_in * 8, words_out * 8)))
        } else if matches!(
            command,
            DeallocatePd | DestroyAh | Deregister | ModifyQp | CloseXrcDomain
        ) {
            (8, 0, 0, None)
        } else {
            (16, read(bytes, 8), words_out * 4, None)
        };
        let body = bytes.get(start..).ok_or(Errno::EINVAL)?;
        Ok((command, Self { owner, pipe, body, response, room, core_sizes }))
    }

    fn core<T: Pod>(&self) -> T {
        read(self.body, 0)
    }

    /// What an extended command has after the core part `C` of the plain one.
    fn extension<C, T: Pod>(&self) -> T {
        let core = self.core_sizes.and_then(|(size, _)| self.body.get(..size));
        read(core.unwrap_or_default(), size_of::<C>())
    }

    /// The driver part of a request whose plain core part is a `C`.
    fn driver<C, T: Pod>(&self) -> T {
        read(self.body, self.core_sizes.map_or(size_of::<C>(), |(size, _)| size))
    }

    fn respond(&self, core: impl Pod, driver: impl Pod) -> Outcome {
        let mut bytes = bytemuck::bytes_of(&core).to_vec();
        if let Some((_, size)) = self.core_sizes {
            // An extended response adds an empty mask and its own length to the plain one.
            bytes.extend(bytemuck::bytes_of(&[0, bytes.len() as u32 + 8]));
            bytes.resize(size, 0);
        }
        bytes.extend(bytemuck::bytes_of(&driver));
        bytes.resize(self.room, 0);
        self.owner.memory.write(self.response, &bytes).map_err(|_| Errno::EFAULT)?;
        Ok(Reply::Done)
    }

    /// An object, unless it is missing or another context's.
    fn own<T>(&self, object: Option<T>, owner: impl Fn(&T) -> Owner) -> Result<T, Errno> {
        object.filter(|object| owner(object).context == self.owner.context).ok_or(Errno::EINVAL)
    }
}

fn require(condition: bool, otherwise: Errno) -> Result<(), Errno> {
    condition.then_some(()).ok_or(otherwise)
}

impl Device {
    /// Carries out one `write` to the device.
    pub fn command(&mut self, owner: Owner, bytes: &[u8], pipe: Option<i32>) -> Reply {
        let outcome = Call::parse(owner, bytes, pipe).and_then(|(command, call)| {
            let handler = match command {
                Command::GetContext => Self::get_context,
                Command::QueryDevice => Self::query_device,
                Command::QueryPort => Self::query_port,
                Command::AllocatePd => Self::allocate_domain,
                Command::DeallocatePd => Self::free_domain,
                Command::CreateAh => Self::create_address,
                Command::DestroyAh => return Ok(Reply::Done),
                Command::Register => Self::register,
                Command::Deregister => Self::deregister,
                Command::CreateChannel => Self::create_channel,
                Command::CreateCq => Self::create_cq,
                Command::DestroyCq => Self::free_cq,
                Command::CreateQp => Self::create_qp,
                Command::QueryQp => Self::query_qp,
                Command::ModifyQp => Self::modify_qp,
                Command::DestroyQp => Self::free_qp,
                Command::CreateSrq => Self::create_srq,
                Command::QuerySrq => Self::query_srq,
                Command::DestroySrq => Self::free_srq,
                Command::OpenXrcDomain => Self::open_xrc_domain,
                Command::CloseXrcDomain => Self::close_xrc_domain,
                Command::CreateXrcSrq => Self::create_xrc_srq,
            };
            handler(self, &call)
        });
        outcome.unwrap_or_else(|errno| Reply::Failed(errno as i32))
    }

    fn context(&mut self, call: &Call) -> Result<&mut Context, Errno> {
        self.contexts.get_mut(&call.owner.context).ok_or(Errno::EIO)
    }

    fn check_domain(&mut self, call: &Call, domain: u32) -> Result<(), Errno> {
        require(self.context(call)?.domains.contains(&domain), Errno::EINVAL)
    }
}
