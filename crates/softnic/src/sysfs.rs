//! The files through which a host's processes discover their adapter and their identity.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use softnic_wire::host_directory;

use crate::Link;
use crate::address::{GID_TABLE_LENGTH, Host};

/// UCX finds the PCI IDs two levels above the device's real path, so that path has a real shape.
const FUNCTION: &str = "devices/pci0000:00/0000:00:10.0";

fn put(path: &Path, line: &str) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    fs::write(path, format!("{line}\n"))
}

fn groups(bytes: &[u8]) -> String {
    bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect::<Vec<_>>()
        .join(":")
}

/// Writes one host's files under the fabric's directory.
pub fn create(fabric: &Path, link: Link, host: Host) -> io::Result<()> {
    let root = fabric.join(host_directory(host.0));
    let id = format!("{:032x}", fastrand::u128(..));
    put(
        &root.join("boot_id"),
        &[&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-"),
    )?;

    let sys = root.join("sys");
    let verbs = sys.join("class/infiniband_verbs");
    let function = sys.join(FUNCTION);
    let device = function.join("infiniband/mlx5_0");
    let port = device.join("ports/1");
    let guid = groups(&host.guid());
    for (directory, name, line) in [
        (&verbs, "abi_version", "6"),
        (&verbs, "uverbs0/abi_version", "1"),
        (&verbs, "uverbs0/ibdev", "mlx5_0"),
        // The number of /dev/null, which stands in for the device file.
        (&verbs, "uverbs0/dev", "1:3"),
        (&function, "vendor", "0x15b3"),
        (&function, "device", "0x1017"),
        (&function, "numa_node", "-1"),
        (&function, "modalias", "pci:v000015B3d00001017sv000015B3sd00000007bc02sc07i00"),
        (&device, "node_type", "1: CA"),
        (&device, "node_guid", &guid),
        (&device, "sys_image_guid", &guid),
        (&device, "board_id", "SOFTNIC"),
        (&port, "pkeys/0", "0xffff"),
    ] {
        put(&directory.join(name), line)?;
    }
    for index in 0..GID_TABLE_LENGTH {
        let gid = host.gid(link, index);
        put(
            &port.join(format!("gids/{index}")),
            &groups(&gid.map_or([0; 16], |g| g.address.octets())),
        )?;
        if link == Link::Roce {
            // The kernel fails a read of a hole's type, which libibverbs takes to mean v1.
            let kind = if gid.is_some_and(|gid| gid.roce_v2) { "RoCE v2" } else { "IB/RoCE v1" };
            put(&port.join(format!("gid_attrs/types/{index}")), kind)?;
            if gid.is_some() {
                put(&port.join(format!("gid_attrs/ndevs/{index}")), "lo")?;
            }
        }
    }
    fs::create_dir_all(sys.join("class/infiniband"))?;
    symlink(&device, sys.join("class/infiniband/mlx5_0"))?;
    symlink(&function, device.join("device"))?;
    symlink(&function, verbs.join("uverbs0/device"))
}
