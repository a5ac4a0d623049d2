//! Reads from Linux's `/proc` which process owns each TCP socket, in every network namespace that is accessible.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;

use crate::base::Name;
use crate::capture::Endpoint;
use crate::model::{LocalProcess, ProcessTable};

/// The number of hexadecimal digits in the id of a container, and the number that Docker and `crictl` display.
const CONTAINER_ID_LENGTH: usize = 64;
const SHORT_CONTAINER_ID_LENGTH: usize = 12;
/// The index of the inode among the columns of `/proc/net/tcp`.
const INODE_COLUMN: usize = 9;

/// The local and the remote endpoint of each connected socket of a network namespace, by inode.
type SocketTable = HashMap<u64, (Endpoint, Endpoint)>;

/// Returns the owner of each socket. Processes that this one may not inspect, or that exit meanwhile, are skipped.
pub fn scan_processes() -> ProcessTable {
    let own_namespace = fs::read_link("/proc/self/ns/net").ok();
    let mut socket_tables: HashMap<PathBuf, SocketTable> = HashMap::default();
    let mut table = ProcessTable::default();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        let directory = entry.path();
        let Ok(namespace) = fs::read_link(directory.join("ns/net")) else { continue };
        let is_own_namespace = Some(&namespace) == own_namespace.as_ref();
        let sockets = socket_tables.entry(namespace).or_insert_with(|| read_sockets(&directory, is_own_namespace));
        if sockets.is_empty() {
            continue;
        }
        let mut process = None;
        for &endpoints in iter_socket_inodes(&directory).filter_map(|inode| sockets.get(&inode)) {
            // A socket that was inherited has several owners. The first has the lowest id, and is usually the parent.
            table
                .entry(endpoints)
                .or_insert_with(|| process.get_or_insert_with(|| Arc::new(describe_process(pid, &directory))).clone());
        }
    }
    table
}

/// Reads the sockets of the network namespace of the process whose directory is `directory`.
fn read_sockets(directory: &Path, is_own_namespace: bool) -> SocketTable {
    let files = ["net/tcp", "net/tcp6"].into_iter().filter_map(|name| File::open(directory.join(name)).ok());
    let lines = files.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    // Every namespace has its own loopback addresses, and only this one's can be captured.
    let is_visible = |(_, (local, _)): &(u64, (Endpoint, Endpoint))| is_own_namespace || !local.get_ip().is_loopback();
    lines.filter_map(|line| parse_socket_line(&line)).filter(is_visible).collect()
}

/// Parses a row of `/proc/net/tcp` or `tcp6`. Returns `None` for the header, a listener, or a socket without an owner.
fn parse_socket_line(line: &str) -> Option<(u64, (Endpoint, Endpoint))> {
    let columns: Vec<_> = line.split_ascii_whitespace().take(INODE_COLUMN + 1).collect();
    let inode = columns.get(INODE_COLUMN)?.parse().ok().filter(|&inode| inode != 0)?;
    let remote = parse_endpoint(columns[2]).filter(|remote| remote.port != 0)?;
    Some((inode, (parse_endpoint(columns[1])?, remote)))
}

/// Parses `ADDRESS:PORT` in hexadecimal. The kernel prints each 32-bit word of the address in the host's byte order.
fn parse_endpoint(text: &str) -> Option<Endpoint> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = hex::decode(address).ok()?;
    for word in bytes.as_chunks_mut::<4>().0 {
        *word = u32::from_be_bytes(*word).to_ne_bytes();
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(octets) => IpAddr::from(octets),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?).into())
}

fn iter_socket_inodes(directory: &Path) -> impl Iterator<Item = u64> {
    fs::read_dir(directory.join("fd")).into_iter().flatten().flatten().filter_map(|descriptor| {
        let target = fs::read_link(descriptor.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

/// The command line is not read, because it may contain a password.
fn describe_process(pid: u32, directory: &Path) -> LocalProcess {
    let name = fs::read(directory.join("comm")).unwrap_or_default();
    let control_groups = fs::read_to_string(directory.join("cgroup")).unwrap_or_default();
    LocalProcess { pid, name: name.trim_ascii_end().into(), container: find_container_id(&control_groups) }
}

/// Returns the innermost container id in the contents of `/proc/PID/cgroup`. Docker, containerd, CRI-O and Podman all
/// name the control group after it.
fn find_container_id(control_groups: &str) -> Option<Name> {
    let mut words = control_groups.rsplit(|character: char| !character.is_ascii_hexdigit());
    words.find(|word| word.len() == CONTAINER_ID_LENGTH).map(|id| id[..SHORT_CONTAINER_ID_LENGTH].into())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn scan_finds_the_owner_of_a_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let endpoints = (stream.local_addr().unwrap().into(), stream.peer_addr().unwrap().into());
        assert_eq!(scan_processes()[&endpoints].pid, std::process::id());
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn ipv6_and_mapped_addresses_are_parsed() {
        for (text, expected) in [
            ("B80D0120000000000000000001000000:1628", "[2001:db8::1]:5672"),
            ("0000000000000000FFFF00000703000A:A866", "10.0.3.7:43110"),
        ] {
            assert_eq!(parse_endpoint(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn container_id_is_found_in_the_control_group_of_each_runtime() {
        let id = "3f2a9c0d1b7e".to_owned() + &"5".repeat(52);
        for path in [
            format!("0::/system.slice/docker-{id}.scope\n"),
            format!("12:pids:/docker/{id}\n0::/\n"),
            format!("0::/kubepods.slice/kubepods-pod0f1e2d3c_4b5a.slice/cri-containerd-{id}.scope\n"),
            format!("0::/machine.slice/libpod-{id}.scope/container\n"),
        ] {
            assert_eq!(find_container_id(&path), Some("3f2a9c0d1b7e".into()), "{path}");
        }
        assert_eq!(find_container_id("0::/user.slice/user-1000.slice/session-3.scope\n"), None);
    }
}
