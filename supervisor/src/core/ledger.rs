//! The results that each session's current turn is owed, and who has laid claim to them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::{CallId, RunId, SessionName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Debt {
    pub session: SessionName,
    /// Stored, so that no other reader gets the result even across a crash of the supervisor.
    pub reader: Option<Reader>,
    /// The run's end is announced. A new core works this out from its tasks.
    #[serde(skip)]
    pub is_due: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reader {
    pub call: CallId,
    pub process: Option<ProcessId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Unfinished,
    /// Any join may take it.
    Offered,
    Claimed,
}

impl Debt {
    fn place(&self) -> (SessionName, Stage) {
        let stage = match (self.is_due, self.reader) {
            (false, _) => Stage::Unfinished,
            (true, None) => Stage::Offered,
            (true, Some(_)) => Stage::Claimed,
        };
        (self.session.clone(), stage)
    }
}

#[derive(Default)]
pub struct Ledger {
    debts: BTreeMap<RunId, Debt>,
    by_place: BTreeMap<(SessionName, Stage), BTreeSet<RunId>>,
    by_reader: BTreeMap<Reader, BTreeSet<RunId>>,
}

impl Ledger {
    pub fn get(&self, run: RunId) -> Option<&Debt> {
        self.debts.get(&run)
    }

    pub fn insert(&mut self, run: RunId, debt: Debt) {
        self.remove(run);
        self.by_place.entry(debt.place()).or_default().insert(run);
        if let Some(reader) = debt.reader {
            self.by_reader.entry(reader).or_default().insert(run);
        }
        self.debts.insert(run, debt);
    }

    pub fn remove(&mut self, run: RunId) -> Option<Debt> {
        fn unlist<K: Ord>(index: &mut BTreeMap<K, BTreeSet<RunId>>, key: K, run: RunId) {
            if index.get_mut(&key).is_some_and(|runs| runs.remove(&run) && runs.is_empty()) {
                index.remove(&key);
            }
        }
        let debt = self.debts.remove(&run)?;
        unlist(&mut self.by_place, debt.place(), run);
        if let Some(reader) = debt.reader {
            unlist(&mut self.by_reader, reader, run);
        }
        Some(debt)
    }

    pub fn at(&self, session: &SessionName, stage: Stage) -> impl Iterator<Item = RunId> + use<'_> {
        self.by_place.get(&(session.clone(), stage)).into_iter().flatten().copied()
    }

    pub fn all_of(&self, session: &SessionName) -> Vec<RunId> {
        [Stage::Unfinished, Stage::Offered, Stage::Claimed]
            .into_iter()
            .flat_map(|stage| self.at(session, stage))
            .collect()
    }

    pub fn claimed_by(&self, chosen: impl Fn(&Reader) -> bool) -> Vec<RunId> {
        self.by_reader
            .iter()
            .filter(|(reader, _)| chosen(reader))
            .flat_map(|(_, runs)| runs)
            .copied()
            .collect()
    }
}
