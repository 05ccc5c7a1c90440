"""What the host reports about itself: OpenTelemetry spans, and recordings of wire traffic."""
