// Package network is the shim's side of a sandbox's networking. It works in the same way for every backend.
//
// To enforce an egress mode, the shim starts a gateway: a helper process with a network namespace of its own. The
// gateway moves the client's interfaces into that namespace, and gives the sandbox veths with the same names and
// addresses. Everything that the sandbox sends then passes nftables rules that are out of its reach. If the gateway
// dies, the shim takes the interfaces down.
//
// This package decides whether a sandbox needs a gateway, runs the process, and defines its messages. It also rewrites
// resolv.conf, and serves CRI's port-forward. Package gateway is the process itself, package proxy is its jailed
// child, and package egress has the rules that both apply.
package network
