variable "region" {
  description = "The home region: the bucket's, and the one to run synchronizers in."
  type        = string
}

variable "bucket" {
  description = "The name of a new bucket, for Farflung alone. Every role can list all of its keys."
  type        = string
}

variable "run" {
  description = "The run's prefix in the bucket. The roles reach this run alone."
  type        = string

  validation {
    condition     = can(regex("^[a-z0-9][a-z0-9-]{0,39}$", var.run))
    error_message = "Use up to 40 lower-case letters, digits and hyphens."
  }
}

variable "clusters" {
  description = "Kubernetes clusters, in any cloud, and the service accounts in them that may take each role."
  type = map(object({
    issuer = string
    # Set it where this account already has a provider for the issuer, as it often does for EKS.
    provider_exists = optional(bool, false)
    # From a role (learner, service or reader) to "namespace:name".
    service_accounts = map(string)
  }))
  default = {}

  validation {
    condition = alltrue([
      for cluster in values(var.clusters) : startswith(cluster.issuer, "https://") && alltrue([
        for role, account in cluster.service_accounts :
        contains(["learner", "service", "reader"], role) && can(regex("^[a-z0-9-]+:[a-z0-9.-]+$", account))
      ])
    ])
    error_message = "An issuer starts with https://, and service_accounts maps learner, service or reader to \"namespace:name\"."
  }
}

variable "principals" {
  description = "From a role (learner, service or reader) to the IAM users and roles that may take it."
  type        = map(list(string))
  default     = {}

  validation {
    condition     = length(setsubtract(keys(var.principals), ["learner", "service", "reader"])) == 0
    error_message = "The roles are learner, service and reader."
  }
}
