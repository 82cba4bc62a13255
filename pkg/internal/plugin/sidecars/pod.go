package sidecars

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Of returns all containers of a pod.
func Of(pod *corev1.PodSpec) (all []Container) {
	for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		all = append(all, Container{Name: c.Name, Image: c.Image, Words: slices.Concat(c.Command, c.Args)})
	}
	return all
}

// NamePattern is a regular expression for the names that Named knows.
func NamePattern() string {
	return livenessName.String() + "|" + healthName.String() + "|" + upstreamName.String()
}

// IsRegistrar reports whether the container registers a node plugin with the kubelet.
func (c Container) IsRegistrar() bool { return c.mentions("-kubelet-registration-path") }
