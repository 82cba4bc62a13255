package place

import "strings"

// Expands reports whether the driver that knows a parameter runs its value as a Go template.
// kubernetes-sigs/aws-ebs-csi-driver, pkg/driver/controller.go, controller_modify_volume.go and pkg/util/template/template.go.
func Expands(parameter string) bool { return strings.HasPrefix(parameter, "tagSpecification") }

// Quote returns what to put into a parameter's value so that the backend gets exactly this text.
func Quote(parameter, text string) string {
	if !Expands(parameter) {
		return text
	}
	// Every brace, since two texts side by side could otherwise open an action together.
	return strings.ReplaceAll(text, "{", `{{"{"}}`)
}
