// Package translate turns Kubernetes objects into CSI messages and back, and
// reads a StorageClass's parameters. It is pure.
package translate

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Policy is a class's csi-outrigger.io/ keys.
type Policy struct {
	Zones   []string
	ZoneKey string
	// Params and Mutable are templates by the driver's parameter name.
	Params, Mutable         map[string]Template
	PVLabels, PVAnnotations []string
	// DeleteAfter is as the class spells it.
	DeleteAfter string
	Recover     Recover
	// PlaceWithSource makes a clone or a restore where its source is.
	PlaceWithSource bool
}

// ClassError is a mistake in a StorageClass, or in a value that its templates read.
type ClassError struct {
	Class string
	Err   error
}

func (e *ClassError) Error() string { return "StorageClass " + e.Class + ": " + e.Err.Error() }
func (e *ClassError) Unwrap() error { return e.Err }

// Advice says what to do.
func (e *ClassError) Advice() string {
	if missing, found := errors.AsType[*MissingError](e.Err); found {
		return missing.Advice()
	}
	return "Correct the class, or the value that it takes from the claim; either retries the claim at once"
}

// policyKeys merges a class's own keys. An annotation beats a parameter.
func policyKeys(class *storagev1.StorageClass) map[string]string {
	keys := map[string]string{}
	for _, from := range []map[string]string{class.Parameters, class.Annotations} {
		for key, value := range from {
			if strings.HasPrefix(key, wellknown.Prefix) {
				keys[key] = value
			}
		}
	}
	return keys
}

// Paused reports whether a class asks for its new claims to be left alone, whatever else is wrong with it.
func Paused(class *storagev1.StorageClass) bool {
	enabled, err := strconv.ParseBool(strings.TrimSpace(policyKeys(class)[wellknown.ClassProvisioning]))
	return err == nil && !enabled
}

// ParsePolicy reads and checks a class's own keys.
func ParsePolicy(class *storagev1.StorageClass) (Policy, error) {
	p := Policy{Params: map[string]Template{}, Mutable: map[string]Template{}}
	keys := policyKeys(class)
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if err := p.set(key, keys[key]); err != nil {
			return Policy{}, &ClassError{class.Name, fmt.Errorf("%s: %w", key, err)}
		}
	}
	return p, nil
}

// OwnKeys returns a class's own keys, in order.
func OwnKeys(class *storagev1.StorageClass) []string {
	return slices.Sorted(maps.Keys(policyKeys(class)))
}

// CheckKeys returns the mistake that would refuse every claim of a class, or else a key that was meant for Outrigger and does not reach it.
func CheckKeys(class *storagev1.StorageClass) error {
	if _, err := ParsePolicy(class); err != nil {
		return err
	}
	if err := new(VolumeIntent).readParameters(class.Parameters); err != nil {
		return &ClassError{class.Name, err}
	}
	for _, from := range []map[string]string{class.Parameters, class.Annotations, class.Labels} {
		for _, key := range slices.Sorted(maps.Keys(from)) {
			if meant := meantKey(key); meant != "" && policyKeys(class)[meant] == "" {
				return &ClassError{class.Name, fmt.Errorf("%s has no effect; did you mean the annotation %s?", key, meant)}
			}
		}
	}
	return nil
}

// meantKey returns the key of Outrigger's that a key with a similar prefix stands for, or "".
func meantKey(key string) string {
	domain, name, qualified := strings.Cut(strings.ToLower(key), "/")
	isSimilar := strings.Contains(domain, "outrigger") || levenshtein.ComputeDistance(domain+"/", wellknown.Prefix) <= 3
	if !qualified || !isSimilar || name == "" {
		return ""
	}
	meant := nearestKey(wellknown.Prefix + name)
	if levenshtein.ComputeDistance(wellknown.Prefix+name, meant) > 3 {
		return ""
	}
	return meant
}

func (p *Policy) set(key, value string) (err error) {
	trimmed := strings.TrimSpace(value)
	switch key {
	case wellknown.ClassZones:
		p.Zones, err = parseList(value)
	case wellknown.ClassZoneKey:
		p.ZoneKey = trimmed
		if len(validation.IsQualifiedName(trimmed)) > 0 {
			err = fmt.Errorf("%q is not a label key", value)
		}
	case wellknown.ClassPVLabels:
		p.PVLabels, err = parsePatterns(value)
	case wellknown.ClassPVAnnotations:
		p.PVAnnotations, err = parsePatterns(value)
	case wellknown.ClassDeleteAfter:
		p.DeleteAfter = trimmed
		_, err = ParseDuration(value)
	case wellknown.ClassTrashLimit:
		_, err = parseTrashLimit(value)
	case wellknown.ClassRecover:
		p.Recover, err = parseRecover(value)
	case wellknown.ClassProvisioning:
		_, err = parseSwitch(value)
	case wellknown.ClassPlaceWithSource:
		p.PlaceWithSource, err = parseSwitch(value)
	default:
		err = p.setTemplate(key, value)
	}
	return err
}

func (p *Policy) setTemplate(key, text string) (err error) {
	if name, isParam := strings.CutPrefix(key, wellknown.ClassParamPrefix); isParam {
		p.Params[name], err = ParseParameter(name, text)
		return err
	}
	if name, isMutable := strings.CutPrefix(key, wellknown.ClassMutablePrefix); isMutable {
		p.Mutable[name], err = ParseParameter(name, text)
		return err
	}
	return fmt.Errorf("unknown key; did you mean %s?", nearestKey(key))
}

// ParseParameter checks the name of one of the driver's parameters, and parses the template for it.
func ParseParameter(name, text string) (Template, error) {
	switch {
	case name == "":
		return nil, errors.New("the parameter has no name")
	case strings.HasPrefix(name, csiPrefix) || strings.HasPrefix(name, wellknown.Prefix):
		return nil, fmt.Errorf("a template cannot set %s or %s keys", csiPrefix, wellknown.Prefix)
	}
	return ParseTemplate(text)
}

func nearestKey(key string) string {
	known := []string{
		wellknown.ClassZones, wellknown.ClassZoneKey, wellknown.ClassPVLabels, wellknown.ClassPVAnnotations,
		wellknown.ClassDeleteAfter, wellknown.ClassProvisioning, wellknown.ClassRecover, wellknown.ClassTrashLimit,
		wellknown.ClassPlaceWithSource,
	}
	if _, name, dotted := strings.Cut(strings.TrimPrefix(key, wellknown.Prefix), "."); dotted {
		known = append(known, wellknown.ClassParamPrefix+name, wellknown.ClassMutablePrefix+name)
	}
	return nearest(key, known)
}

func nearest(word string, known []string) string {
	word = strings.ToLower(word[:min(len(word), 256)])
	return slices.MinFunc(known, func(a, b string) int {
		return levenshtein.ComputeDistance(word, a) - levenshtein.ComputeDistance(word, b)
	})
}

func parseSwitch(value string) (bool, error) {
	on, err := strconv.ParseBool(strings.TrimSpace(value))
	if err != nil {
		return false, fmt.Errorf(`%q is neither "true" nor "false"`, value)
	}
	return on, nil
}

func parseList(value string) ([]string, error) {
	var entries []string
	for i, entry := range strings.Split(value, ",") {
		entry = strings.TrimSpace(entry)
		if entry == "" {
			return nil, fmt.Errorf("entry %d of %q is empty; write a comma list such as \"a, b\"", i+1, value)
		}
		if strings.ContainsAny(entry, " \t\r\n") {
			return nil, fmt.Errorf("entry %q has a space in it; separate entries with commas", entry)
		}
		entries = append(entries, entry)
	}
	return slices.Compact(slices.Sorted(slices.Values(entries))), nil
}

func parsePatterns(value string) ([]string, error) {
	if strings.TrimSpace(value) == "" {
		return nil, nil // an empty annotation switches a parameter off
	}
	patterns, err := parseList(value)
	for _, pattern := range patterns {
		if strings.Contains(strings.TrimSuffix(pattern, "*"), "*") {
			return nil, fmt.Errorf("%q has a * that is not at its end", pattern)
		}
	}
	return patterns, err
}

// copyKeys returns the entries that match a pattern, except reserved ones, which
// would let a tenant steer Kubernetes or Outrigger through the PV.
func copyKeys(from map[string]string, patterns []string) map[string]string {
	var copied map[string]string
	for key, value := range from {
		matches := slices.ContainsFunc(patterns, func(pattern string) bool {
			prefix, wild := strings.CutSuffix(pattern, "*")
			return key == pattern || wild && strings.HasPrefix(key, prefix)
		})
		if matches && !reserved(key) {
			copied = with(copied, key, value)
		}
	}
	return copied
}

func reserved(key string) bool {
	domain, _, qualified := strings.Cut(strings.ToLower(key), "/")
	return qualified && slices.ContainsFunc([]string{"kubernetes.io", "k8s.io", "csi-outrigger.io"}, func(owned string) bool {
		return domain == owned || strings.HasSuffix(domain, "."+owned)
	})
}

// ParseDuration reads a delete-after value: Go's durations, with whole days allowed in front.
func ParseDuration(value string) (time.Duration, error) {
	const day = 24 * time.Hour
	bad := fmt.Errorf("%.40q is not a duration such as 90m, 72h or 7d", value)
	var total time.Duration
	rest := strings.TrimSpace(value)
	if count, after, hasDays := strings.Cut(rest, "d"); hasDays {
		days, err := strconv.ParseUint(count, 10, 16)
		if err != nil {
			return 0, bad
		}
		total, rest = time.Duration(days)*day, after
		if rest == "" {
			return total, nil
		}
	}
	d, err := time.ParseDuration(rest)
	if err != nil || d < 0 || d > math.MaxInt64-total {
		return 0, bad
	}
	return total + d, nil
}

// Tokens lists what the policy's templates read.
func (p Policy) Tokens() []Token {
	var tokens []Token
	for _, templates := range []map[string]Template{p.Params, p.Mutable} {
		for _, template := range templates {
			tokens = append(tokens, template.Tokens()...)
		}
	}
	return tokens
}
