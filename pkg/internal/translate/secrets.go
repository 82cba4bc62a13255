package translate

import (
	"fmt"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// csiPrefix starts the class parameters that are for the sidecar and not the driver.
// `make generate` copies this list to docs/class-keys.md.
//
//   - `csi.storage.k8s.io/fstype`: The file system. The default is `--default-fstype`.
//   - `csi.storage.k8s.io/<kind>-secret-name`: The Secret for one kind of call: `provisioner`, `controller-publish`,
//     `node-stage`, `node-publish`, `controller-expand`, `node-expand` or `controller-modify`. It may use `${pv.name}`,
//     `${pvc.namespace}`, `${pvc.name}` and `${pvc.annotations['k']}`. There are no other tokens and no defaults, or a tenant
//     could name another's Secret. The Secret's values must be UTF-8.
//   - `csi.storage.k8s.io/<kind>-secret-namespace`: That Secret's namespace. It may use `${pv.name}` and `${pvc.namespace}`.
//   - `csi.storage.k8s.io/secret-name`: The Secret for each kind that has none of its own.
//   - `csi.storage.k8s.io/secret-namespace`: That Secret's namespace.
//   - `fstype`: Deprecated. It is honoured, and still sent to the driver.
//   - `csiProvisionerSecretName`: Deprecated, like its `Namespace` and the same for `csiControllerPublish`, `csiNodeStage`
//     and `csiNodePublish`. They are honoured, and still sent to the driver.
const csiPrefix = "csi.storage.k8s.io/"

// secretKind is one of the seven uses of a Secret. Old is the stem of its deprecated keys, if it has any.
type secretKind struct{ name, old string }

func provisionerSecret() secretKind { return secretKind{"provisioner", "csiProvisioner"} }

func secretKinds() []secretKind {
	return []secretKind{
		provisionerSecret(), {"controller-publish", "csiControllerPublish"}, {"node-stage", "csiNodeStage"},
		{"node-publish", "csiNodePublish"}, {"controller-expand", ""}, {"node-expand", ""}, {"controller-modify", ""},
	}
}

// keys returns the kind's name and namespace keys. The zero kind is the fallback for all.
func (k secretKind) keys() (name, namespace string) {
	stem := csiPrefix + strings.TrimPrefix(k.name+"-secret-", "-")
	return stem + "name", stem + "namespace"
}

// templates returns the class's templates for the kind, which are empty if it has none.
func (k secretKind) templates(parameters map[string]string) (name, namespace string, err error) {
	nameKey, namespaceKey := k.keys()
	read := func(key, oldSuffix string) (string, error) {
		value, found := parameters[key]
		if old, oldFound := parameters[k.old+oldSuffix]; oldFound && k.old != "" {
			if found {
				return "", fmt.Errorf("both %s and %s are set; keep the first", key, k.old+oldSuffix)
			}
			value, found = old, true
		}
		if found && value == "" {
			return "", fmt.Errorf("%s is empty; give it a value or remove it", key)
		}
		return value, nil
	}
	if name, err = read(nameKey, "SecretName"); err != nil {
		return "", "", err
	}
	if namespace, err = read(namespaceKey, "SecretNamespace"); err != nil {
		return "", "", err
	}
	if (name == "") != (namespace == "") {
		return "", "", fmt.Errorf("only one of %s and %s is set; set both", nameKey, namespaceKey)
	}
	return name, namespace, nil
}

// resolve returns the kind's Secret for a claim, or nil. The tokens are exactly
// upstream's: with more, a tenant could name another's Secret. Read hears of each annotation used.
func (k secretKind) resolve(
	parameters map[string]string,
	volume string,
	claim *corev1.PersistentVolumeClaim,
	read func(Token),
) (*corev1.SecretReference, error) {
	name, namespace, err := k.templates(parameters)
	if err == nil && name == "" {
		k = secretKind{}
		name, namespace, err = k.templates(parameters)
	}
	if err != nil || name == "" {
		return nil, err
	}
	nameKey, namespaceKey := k.keys()
	expand := func(key, template string, isName bool, validate func(string) []string) string {
		value := os.Expand(template, func(token string) string {
			annotation, opened := strings.CutPrefix(token, FieldClaimAnnotations+"['")
			annotation, closed := strings.CutSuffix(annotation, "']")
			switch {
			case token == "pv.name":
				return volume
			case token == "pvc.namespace":
				return claim.Namespace
			case isName && token == "pvc.name":
				return claim.Name
			case isName && opened && closed:
				read(Token{FieldClaimAnnotations, annotation})
				value, found := claim.Annotations[annotation]
				if !found && err == nil {
					err = fmt.Errorf("%s: %w", key, &MissingError{Token{FieldClaimAnnotations, annotation}})
				}
				return value
			case err == nil:
				err = fmt.Errorf("%s: ${%s} is not allowed there; a namespace takes ${pv.name} and ${pvc.namespace}, "+
					"a name also ${pvc.name} and ${pvc.annotations['key']}", key, token)
			}
			return ""
		})
		if err == nil && len(validate(value)) > 0 {
			err = fmt.Errorf("%s is %q and resolves to %.80q, which is not a valid name", key, template, value)
		}
		return value
	}
	ref := &corev1.SecretReference{
		Namespace: expand(namespaceKey, namespace, false, validation.IsDNS1123Label),
		Name:      expand(nameKey, name, true, validation.IsDNS1123Subdomain),
	}
	if err != nil {
		return nil, err
	}
	return ref, nil
}
