//! Rewrites a rule that begins or ends with itself as loops, which need no unrolling.

use super::syntax::Node;

/// Treats the rule's alternatives as operands and as prefix, postfix and infix operators. The rule matches any
/// well-formed sequence of those.
pub(super) fn rewrite(name: &str, rule: Node) -> Node {
    let Node::Choice(options) = rule else { return rule };
    let is_own = |node: &Node| matches!(node, Node::Name(other) if other == name);
    let [mut operands, mut prefixes, mut postfixes, mut infixes] = [const { Vec::new() }; 4];
    for option in options {
        let nodes = if let Node::Sequence(nodes) = option { nodes } else { vec![option] };
        match &nodes[..] {
            [first, between @ .., last] if is_own(first) && is_own(last) => infixes.push(between.to_vec()),
            [first, rest @ ..] if is_own(first) => postfixes.push(rest.to_vec()),
            [rest @ .., last] if is_own(last) => prefixes.push(rest.to_vec()),
            _ => operands.push(nodes),
        }
    }
    let any = |node| Node::Repeat(Box::new(node), "*".into(), true);
    let unit = Node::Sequence(vec![any(choice(prefixes)), choice(operands), any(choice(postfixes))]);
    if infixes.is_empty() {
        return unit;
    }
    Node::Sequence(vec![unit.clone(), any(Node::Sequence(vec![choice(infixes), unit]))])
}

/// Factors out a name that ends every alternative, as in `("+" | "-") term`. The shorter pattern leaves room for deeper
/// nesting.
fn choice(mut options: Vec<Vec<Node>>) -> Node {
    let ends_all = |last: &&Node| matches!(last, Node::Name(_)) && options.iter().all(|each| each.last() == Some(last));
    let end = options.first().and_then(|first| first.last()).filter(ends_all).cloned();
    if end.is_some() {
        for option in options.iter_mut() {
            option.pop();
        }
    }
    let choice = Node::Choice(options.into_iter().map(Node::Sequence).collect());
    Node::Sequence([choice].into_iter().chain(end).collect())
}
