// Package kubernetes keeps in go.mod what the program e2e.test needs. That is the test of a package, which no tool line can name.
package kubernetes

import _ "k8s.io/kubernetes/test/e2e" // Built with go test -c.
