//! A stack of blocks for each size class, linked through one fixed table.

#![forbid(unsafe_code)]

use std::{array, hint::select_unpredictable, iter, mem};

use super::policy::{CLASSES, MAX_BLOCKS};
use crate::heap::carve::{Block, Class};

/// The index that ends a list. No node has it, so one bounds check also finds the end.
const END: u16 = u16::MAX;

#[derive(Clone, Copy)]
struct List {
    head: u16,
    len: u16,
}

#[derive(Clone, Copy)]
struct Node {
    addr: usize,
    id: u32,
    next: u16,
}

pub(super) struct FreeLists {
    /// The first node that holds no block.
    unused: u16,
    /// The size of all the blocks together, and their number.
    bytes: usize,
    count: u16,
    /// One bit for each list that has blocks.
    stocked: [u64; CLASSES / 64],
    lists: [List; CLASSES],
    nodes: [Node; MAX_BLOCKS],
}

impl FreeLists {
    pub(super) fn new() -> FreeLists {
        let next = |index| if index + 1 < MAX_BLOCKS { index as u16 + 1 } else { END };
        FreeLists {
            unused: 0,
            bytes: 0,
            count: 0,
            stocked: [0; CLASSES / 64],
            lists: [List { head: END, len: 0 }; CLASSES],
            nodes: array::from_fn(|index| Node { addr: 0, id: 0, next: next(index) }),
        }
    }

    #[inline(always)]
    pub(super) fn len(&self, class: Class) -> usize {
        self.lists.get(class.index()).map_or(0, |list| list.len.into())
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn count(&self) -> usize {
        self.count.into()
    }

    /// Returns whether there was room for the block.
    #[inline(always)]
    pub(super) fn push(&mut self, block: Block) -> bool {
        let (index, unused) = (block.class.index(), self.unused);
        let (Some(list), Some(node)) =
            (self.lists.get_mut(index), self.nodes.get_mut(usize::from(unused)))
        else {
            return false;
        };
        self.unused = node.next;
        *node = Node { addr: block.addr, id: block.id as u32, next: list.head };
        *list = List { head: unused, len: list.len + 1 };
        self.stocked[index / 64] |= 1 << (index % 64);
        self.bytes += block.size();
        self.count += 1;
        true
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class) -> Option<Block> {
        let list = self.lists.get_mut(class.index())?;
        let node = self.nodes.get_mut(usize::from(list.head))?;
        let next = mem::replace(&mut node.next, self.unused);
        self.unused = mem::replace(&mut list.head, next);
        list.len -= 1;
        self.stocked[class.index() / 64] ^= u64::from(list.len == 0) << (class.index() % 64);
        self.bytes -= class.size();
        self.count -= 1;
        Some(node.block(class))
    }

    /// Pops a block of the largest class that has any, if that is `least` or larger.
    #[inline(always)]
    pub(super) fn pop_largest(&mut self, least: Class) -> Option<Block> {
        if self.bytes < least.size() {
            return None;
        }
        // The bitmap is searched with no branches, since they would be unpredictable.
        let ends = (0..).zip(self.stocked).map(|(word, bits)| {
            select_unpredictable(bits == 0, 0, (word + 1) * 64 - bits.leading_zeros() as usize)
        });
        let end = ends.max().filter(|&end| end > least.index())?;
        self.pop(Class::from_index(end - 1))
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.lists.iter().enumerate().flat_map(|(index, list)| {
            self.nodes_from(list.head).map(move |node| node.block(Class::from_index(index)))
        })
    }

    fn nodes_from(&self, first: u16) -> impl Iterator<Item = &Node> {
        let node = |index: u16| self.nodes.get(usize::from(index));
        iter::successors(node(first), move |before| node(before.next))
    }
}

impl Node {
    #[inline(always)]
    fn block(&self, class: Class) -> Block {
        Block { addr: self.addr, id: self.id as usize, class }
    }
}
