//! Nothing that a task started outlives it.

use crate::harness::Rig;

#[test]
fn stop_kills_a_grandchild_in_its_own_session() {
    let rig = Rig::new();
    let id = rig.start(&["--", "sh", "-c", "(setsid sh -c 'echo $$ > pid; exec sleep 300' &); sleep 300"]);
    let grandchild = rig.read_when_written("pid").parse().unwrap();
    assert!(rig.programs().contains(&grandchild));

    assert_fields!(rig.json(&["stop", &id]), {"status": "cancelled", "reason": "stopped", "survivors": []});
    rig.assert_no_programs();
}
