package driver

import (
	"cmp"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
)

// DownError means that a call was not sent, because the driver is away.
type DownError struct {
	// driver is empty until it has given its name.
	driver string
	cause  error
}

func (e *DownError) Error() string {
	return strings.TrimSpace("the CSI driver "+e.driver) + " is down: " + e.cause.Error()
}

// Advice says what to do.
func (e *DownError) Advice() string {
	return "Check the driver's container, beside Outrigger's; work resumes as soon as it is back"
}

// Error is a call that was sent and did not succeed. It is deliberately not a
// gRPC status: the provisioning library would park InvalidArgument for five minutes.
type Error struct {
	Call string
	Code codes.Code
	// Message is the driver's words, without any secret of the request.
	Message string
	// Unanswered says that the error is not the driver's: the call timed out, or its connection broke.
	Unanswered bool
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s failed with %s: %s", e.Call, e.Code, e.Message)
}

// Advice says what to do, as far as the code alone can tell.
func (e *Error) Advice() string {
	switch {
	case e.Code == codes.DeadlineExceeded && e.Unanswered:
		return "The call may still take effect and is repeated; raise --timeout if the backend needs longer"
	case e.Unanswered:
		return "The call may still take effect and is repeated; check the driver's log if this lasts"
	default:
		return "Check the driver's log and the backend"
	}
}

// Answered reports whether err is the driver's own reply to a call, whatever its code.
func Answered(err error) bool {
	var e *Error
	return errors.As(err, &e) && !e.Unanswered
}

// CodeOf returns the gRPC code of a call that was sent, and OK for any other error.
func CodeOf(err error) codes.Code {
	if e, wasSent := errors.AsType[*Error](err); wasSent {
		return e.Code
	}
	return codes.OK
}

var namesCredential = regexp.MustCompile(`(?i)pass|key|token|secret|cred`)

// notShownBy leaves out the values of a Secret that a request also has as a parameter or an attribute. A class
// or a PV shows those to everyone, and a user's name is often that of a pool, which an error has to name.
// A value whose key sounds like a credential is never left out.
func notShownBy(request proto.Message, secrets map[string]string) map[string]string {
	if len(secrets) == 0 {
		return nil
	}
	hidden := maps.Clone(secrets)
	for field, value := range request.ProtoReflect().Range {
		if !field.IsMap() || field.Name() == "secrets" {
			continue
		}
		for _, shown := range value.Map().Range {
			maps.DeleteFunc(hidden, func(key, secret string) bool { return secret == shown.String() && !namesCredential.MatchString(key) })
		}
	}
	return hidden
}

// redact removes the values of secrets from text, in the spellings that drivers
// print. Shorter values than four bytes would match ordinary words, and hide nothing.
func redact(text string, secrets map[string]string) string {
	values := slices.SortedFunc(maps.Values(secrets), func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, value := range values {
		if len(value) < 4 {
			continue
		}
		quoted := strconv.Quote(value)
		for _, spelling := range []string{
			value, strings.TrimSpace(value), quoted[1 : len(quoted)-1], hex.EncodeToString([]byte(value)),
			base64.StdEncoding.EncodeToString([]byte(value)), base64.RawURLEncoding.EncodeToString([]byte(value)),
		} {
			if spelling != "" {
				pairs = append(pairs, spelling, "***")
			}
		}
	}
	return strings.NewReplacer(pairs...).Replace(text)
}
