//! Whatever a client does on the socket, it harms nobody else.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use subvisor_protocol::greeting::{GREETING_BYTES, Intent, PROTOCOL_VERSION};
use subvisor_protocol::messages::{Request, Target};

use crate::harness::{Ran, Rig, eventually, procs};

/// A supervisor with a task that must come to no harm.
struct Served {
    rig: Rig,
    id: String,
    supervisor: i32,
}

impl Served {
    fn new() -> Self {
        let rig = Rig::new();
        let id = rig.start(&["--", "sleep", "300"]);
        Self { supervisor: rig.supervisor(), id, rig }
    }

    fn connect(&self, opening: &[&[u8]]) -> UnixStream {
        let mut stream = UnixStream::connect(self.rig.home.join("supervisor.sock")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        // The supervisor may hang up before it has heard everything.
        let _ = stream.write_all(&opening.concat());
        stream
    }

    #[track_caller]
    fn assert_unharmed(&self) {
        self.rig.call(&["run", "--", "true"]).ok();
        assert_fields!(self.rig.running(&self.id), {"status": "running"});
        assert_eq!(self.rig.supervisor(), self.supervisor);
    }
}

/// What the supervisor says before it hangs up.
#[track_caller]
fn last_words(mut stream: UnixStream) -> Vec<u8> {
    let mut words = Vec::new();
    if let Err(error) = stream.read_to_end(&mut words) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    words
}

fn of_another_version(intent: Intent) -> Vec<u8> {
    [&b"SUBVISOR"[..], &9999u32.to_le_bytes(), &[intent as u8]].concat()
}

#[test]
fn silent_and_slow_clients_hold_up_nobody() {
    let served = Served::new();
    let hello = Intent::Client.greeting();
    let half_a_frame = [&hello[..], &(60u32 << 20).to_le_bytes(), b"x"].concat();
    let openings = [&[][..], &hello[..5], &hello, &half_a_frame];
    let _idle: Vec<_> = openings.iter().cycle().take(60).map(|opening| served.connect(&[opening])).collect();
    served.assert_unharmed();
    // A request of this size competes with the frames that never finish.
    let ran =
        served.rig.call_with_stdin(&["run", "--background", "--stdin", "-", "--", "true"], vec![0; 2 << 20]);
    ran.ok();
}

#[test]
fn a_client_that_sends_garbage_is_dropped() {
    let served = Served::new();
    let (client, worker) = (Intent::Client.greeting(), Intent::Worker.greeting());
    last_words(served.connect(&[b"GET / HTTP/1.1\r\n\r\n"]));
    for hello in [client, worker] {
        last_words(served.connect(&[&hello, &u32::MAX.to_le_bytes()]));
        last_words(served.connect(&[&hello, &0u32.to_le_bytes()]));
    }
    let mut random = fastrand::Rng::with_seed(1);
    for length in (1..40u32).cycle().take(400) {
        // Small bytes select real requests, and the large ones declare huge lengths.
        let body: Vec<_> =
            (0..length).map(|_| random.choice([0, 1, 2, 3, 5, 252, 253, 255]).unwrap()).collect();
        let stream = served.connect(&[&client, &(length + 1).to_le_bytes(), &body, &[255]]);
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        last_words(stream);
    }
    served.assert_unharmed();
}

#[test]
fn a_client_that_never_reads_its_replies_costs_no_memory() {
    let served = Served::new();
    let big = served.rig.record_of(&[], "seq 100000");
    let show = Request::Show(Target { task: big["id"].as_str().unwrap().parse().unwrap(), run: None });
    let requests = subvisor_protocol::codec::encode(&show).unwrap().repeat(100_000);
    let before = procs::resident_kib(served.supervisor);
    let mut stream = served.connect(&[&Intent::Client.greeting()]);
    stream.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    assert!((0..100).any(|_| stream.write_all(&requests).is_err()), "it took every request");
    served.assert_unharmed();
    assert!(procs::resident_kib(served.supervisor) < before + 16 * 1024);
}

#[test]
fn a_client_of_another_version_is_told_ours_and_can_still_shut_down() {
    let served = Served::new();
    assert_eq!(
        last_words(served.connect(&[&of_another_version(Intent::Client)])),
        Intent::Welcome.greeting()
    );
    served.assert_unharmed();

    last_words(served.connect(&[&of_another_version(Intent::Shutdown)]));
    eventually("it has left", || !procs::is_alive(served.supervisor));
    assert_fields!(served.rig.show(&served.id), {"reason": "stopped"});
}

#[test]
fn a_supervisor_of_another_version_is_refused_naming_both() {
    let rig = Rig::with_config("");
    let socket = rig.home.join("supervisor.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    let call = rig.spawn(&["--json", "run", "--", "true"]);
    let (mut stream, _) = listener.accept().unwrap();
    stream.read_exact(&mut [0; GREETING_BYTES]).unwrap();
    stream.write_all(&of_another_version(Intent::Welcome)).unwrap();

    let message = Ran::of(call).refused("version_mismatch");
    assert!(message.contains("version 9999") && message.contains(&format!("version {PROTOCOL_VERSION}")));
    std::fs::remove_file(socket).unwrap();
}

#[test]
fn another_users_home_is_refused() {
    let rig = Rig::with_config("");
    // Root can give a folder away, and for everyone else `/` is another user's.
    let home = match nix::unistd::geteuid().is_root() {
        true => std::os::unix::fs::chown(&rig.home, Some(65534), None).map(|()| rig.home.clone()).unwrap(),
        false => "/".into(),
    };
    rig.call_json(&["--home", home.to_str().unwrap(), "list"]).refused("not_permitted");
}

#[test]
fn the_socket_is_closed_to_other_users() {
    use std::os::unix::fs::PermissionsExt;

    let served = Served::new();
    assert_eq!(served.rig.home.metadata().unwrap().permissions().mode() & 0o077, 0);
    // Only root can be another user, to try what is left when the folder's mode fails.
    if nix::unistd::geteuid().is_root() {
        served.rig.shell("chmod 777 . home home/supervisor.sock").ok();
        let words = std::thread::scope(|scope| scope.spawn(|| shut_down_as_nobody(&served)).join().unwrap());
        assert_eq!(words, b"");
    }
    served.assert_unharmed();
}

#[allow(unsafe_code)]
fn shut_down_as_nobody(served: &Served) -> Vec<u8> {
    // SAFETY: the call takes no pointer. Unlike libc's wrapper, it changes this thread alone.
    assert_eq!(unsafe { nix::libc::syscall(nix::libc::SYS_setresuid, -1, 65534, -1) }, 0);
    last_words(served.connect(&[&Intent::Shutdown.greeting()]))
}
