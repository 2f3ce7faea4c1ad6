apiVersion: v2
name: ebbtide
description: Removes empty nodes, replaces drifted ones and consolidates underused ones
type: application
version: 0.1.0
appVersion: 0.1.0
