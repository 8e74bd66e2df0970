//! Graphs, their replay, and the user objects that they keep alive.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use emulated_machine::{Handles, lock};

use crate::error::{Error, Result, check_flags, require};
use crate::out::Out;
use crate::stream::Stream;

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;
/// It changes nothing, since an allocation's memory serves every replay.
const AUTO_FREE_ON_LAUNCH: u64 = 1;
const KERNEL_NODE: u32 = 0;
const ALLOCATION_NODE: u32 = 10;

/// What an allocation node makes.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub device: usize,
    pub address: usize,
    pub bytes: usize,
}

#[derive(Clone)]
struct Node {
    /// Its graph and its number there, once it is in an executable one.
    source: Option<(usize, usize)>,
    after: Vec<usize>,
    allocation: Option<Allocation>,
    enqueue: Arc<dyn Fn(&Stream) -> Result + Send + Sync>,
}

#[derive(Clone, Default)]
struct Contents {
    nodes: Vec<Node>,
    objects: Vec<Arc<UserObject>>,
}

#[derive(Default)]
pub struct Graph(Mutex<Contents>);

/// It has one reference, which is the application's until a graph takes it.
struct UserObject {
    destroy: unsafe extern "C" fn(*mut c_void),
    argument: usize,
}

pub static GRAPHS: Handles<Graph> = Handles::new();
/// Their nodes are in the order in which they run.
static EXECUTABLES: Handles<Mutex<Arc<Contents>>> = Handles::new();
/// A graph, and a place in it.
static NODES: Handles<(usize, usize)> = Handles::new();
static OBJECTS: Handles<UserObject> = Handles::new();

impl Drop for UserObject {
    fn drop(&mut self) {
        let Self { destroy, argument } = *self;
        // SAFETY: The application gave it for this. No call may wait for it.
        std::thread::spawn(move || unsafe { destroy(argument as *mut c_void) });
    }
}

impl Graph {
    /// Gives the new node's number.
    pub fn add(
        &self,
        after: Vec<usize>,
        enqueue: impl Fn(&Stream) -> Result + Send + Sync + 'static,
    ) -> usize {
        let nodes = &mut lock(&self.0).nodes;
        nodes.push(Node { source: None, after, allocation: None, enqueue: Arc::new(enqueue) });
        nodes.len() - 1
    }

    /// Whether every node is among `last`, or before one of them.
    pub fn ends_in(&self, last: &[usize]) -> bool {
        let nodes = &lock(&self.0).nodes;
        let mut is_followed = vec![false; nodes.len()];
        nodes
            .iter()
            .flat_map(|node| &node.after)
            .chain(last)
            .for_each(|&it| is_followed[it] = true);
        !is_followed.contains(&false)
    }
}

/// Says what the newest node allocates.
pub fn note_allocation(graph: usize, allocation: Allocation) -> Result {
    let graph = GRAPHS.get(graph)?;
    lock(&graph.0).nodes.last_mut().ok_or(Error::INVALID_VALUE)?.allocation = Some(allocation);
    Ok(())
}

/// # Safety
///
/// `out` is null, or has room for `count` handles.
pub unsafe fn nodes(graph: usize, out: *mut usize, count: Option<&mut usize>) -> Result {
    let (count, total) =
        (count.ok_or(Error::INVALID_VALUE)?, lock(&GRAPHS.get(graph)?.0).nodes.len());
    if out.is_null() {
        *count = total;
        return Ok(());
    }
    require(*count > 0, Error::INVALID_VALUE)?;
    *count = total.min(*count);
    // SAFETY: The caller's promise.
    (0..*count).for_each(|nth| unsafe { out.add(nth).write(node_handle(graph, nth)) });
    Ok(())
}

pub fn node_handle(graph: usize, nth: usize) -> usize {
    NODES.insert((graph, nth))
}

/// The numbers of these nodes, which must be the graph's.
pub fn places(graph: usize, nodes: &[usize]) -> Result<Vec<usize>> {
    let place = |&node| {
        let (owner, nth) = *NODES.get(node)?;
        require(owner == graph, Error::INVALID_VALUE).map(|()| nth)
    };
    nodes.iter().map(place).collect()
}

pub fn allocation_of(node: usize) -> Result<Option<Allocation>> {
    let (graph, nth) = *NODES.get(node)?;
    Ok(lock(&GRAPHS.get(graph)?.0).nodes[nth].allocation)
}

/// Any other node passes for a kernel's.
pub fn node_type(node: usize, out: Out<u32>) -> Result {
    out.set(allocation_of(node)?.map_or(KERNEL_NODE, |_| ALLOCATION_NODE))
}

pub fn destroy(graph: usize) -> Result {
    NODES.retain(|node| node.0 != graph);
    GRAPHS.remove(graph).map(drop).map_err(|_| Error::INVALID_VALUE)
}

/// Branches run one at a time, the one that was captured last first, so that a missing edge shows.
pub fn instantiate(out: Out<usize>, graph: usize, flags: u64) -> Result {
    require(flags & !AUTO_FREE_ON_LAUNCH == 0, Error::INVALID_VALUE)?;
    let Contents { nodes, objects } = lock(&GRAPHS.get(graph)?.0).clone();
    let (mut has_run, mut ordered) = (vec![false; nodes.len()], Vec::new());
    while let Some(next) = (0..nodes.len())
        .rfind(|&node| !has_run[node] && nodes[node].after.iter().all(|&it| has_run[it]))
    {
        has_run[next] = true;
        ordered.push(Node { source: Some((graph, next)), ..nodes[next].clone() });
    }
    out.fill(|| Ok(EXECUTABLES.insert(Arc::new(Contents { nodes: ordered, objects }).into())))
}

pub fn launch(executable: usize, stream: usize) -> Result {
    let contents = lock(&*EXECUTABLES.get(executable)?).clone();
    let stream = Stream::get(stream)?;
    contents.nodes.iter().try_for_each(|node| (node.enqueue)(&stream))?;
    // A replay that is in flight keeps the objects.
    stream.run(move || drop(contents));
    Ok(())
}

/// Changes what later replays do for a node of the executable graph's source, which must be live.
pub fn replace_node(
    executable: usize,
    node: usize,
    enqueue: impl Fn(&Stream) -> Result + Send + Sync + 'static,
) -> Result {
    let (executable, source) = (EXECUTABLES.get(executable)?, Some(*NODES.get(node)?));
    let mut contents = lock(&executable);
    let node = Arc::make_mut(&mut contents).nodes.iter_mut().find(|it| it.source == source);
    node.ok_or(Error::INVALID_VALUE)?.enqueue = Arc::new(enqueue);
    Ok(())
}

pub fn destroy_executable(executable: usize) -> Result {
    EXECUTABLES.remove(executable).map(drop).map_err(|_| Error::INVALID_VALUE)
}

pub fn create_object(
    out: Out<usize>,
    argument: usize,
    destroy: Option<unsafe extern "C" fn(*mut c_void)>,
    (references, flags): (u32, u32),
) -> Result {
    let destroy = destroy.filter(|_| flags == NO_DESTRUCTOR_SYNC).ok_or(Error::INVALID_VALUE)?;
    require(references == 1, Error::NOT_SUPPORTED)?;
    out.fill(|| Ok(OBJECTS.insert(UserObject { destroy, argument })))
}

pub fn release_object(object: usize, references: u32) -> Result {
    require(references == 1, Error::NOT_SUPPORTED)?;
    Ok(OBJECTS.remove(object).map(drop)?)
}

pub fn retain_object(graph: usize, object: usize, references: u32, flags: u32) -> Result {
    check_flags(flags, MOVE)?;
    require(references == 1, Error::NOT_SUPPORTED)?;
    let graph = GRAPHS.get(graph)?;
    let object = if flags == MOVE { OBJECTS.remove(object) } else { OBJECTS.get(object) }?;
    lock(&graph.0).objects.push(object);
    Ok(())
}
