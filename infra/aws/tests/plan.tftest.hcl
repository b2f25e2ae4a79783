# Against a mock provider: the real one's schema, and no request to AWS.
mock_provider "aws" {
  mock_data "aws_partition" {
    defaults = { partition = "aws" }
  }
  mock_data "aws_caller_identity" {
    defaults = { account_id = "111122223333" }
  }
}

variables {
  region = "eu-west-1"
  bucket = "example"
  run    = "first"
  clusters = {
    home = { issuer = "https://home.example.com/id", provider_exists = true, service_accounts = { service = "ml:home" } }
    far  = { issuer = "https://far.example.com", service_accounts = { learner = "ml:far" } }
  }
  principals = { learner = ["arn:aws:iam::111122223333:user/lab"] }
}

run "a_cluster_takes_only_its_own_role" {
  command = plan

  assert {
    condition     = keys(aws_iam_role.this) == ["learner", "service"] && keys(aws_iam_openid_connect_provider.cluster) == ["far"]
    error_message = "A role or provider is missing, or is there unasked."
  }
  assert {
    condition = [for s in jsondecode(aws_iam_role.this["service"].assume_role_policy).Statement : s.Condition.StringEquals] == [
      { "home.example.com/id:aud" = "sts.amazonaws.com", "home.example.com/id:sub" = "system:serviceaccount:ml:home" }
    ]
    error_message = "Something other than the home cluster's account may act as a service."
  }
  assert {
    condition     = length(jsondecode(aws_iam_role.this["learner"].assume_role_policy).Statement) == 2
    error_message = "The far cluster and the lab must both be able to train."
  }
  assert {
    condition     = strcontains(aws_iam_role_policy.this["learner"].policy, "arn:aws:s3:::example/first/contributions/*")
    error_message = "The learner's policy does not name this run."
  }
}

run "records_are_spared" {
  command = plan

  assert {
    condition = [
      for rule in aws_s3_bucket_lifecycle_configuration.this.rule : rule.filter[0].prefix if length(rule.expiration) > 0
    ] == ["first/probes/"]
    error_message = "Something other than probes expires."
  }
  assert {
    condition = [
      for s in jsondecode(aws_s3_bucket_policy.this.policy).Statement :
      s.Action if s.Effect == "Deny" && contains(s.Resource, "arn:aws:s3:::example/*/commits/*")
    ] == ["s3:DeleteObject", "s3:PutObject"]
    error_message = "A commit can be deleted or replaced."
  }
}

run "a_wildcard_cannot_widen_a_role" {
  command = plan

  variables {
    run = "*"
  }
  expect_failures = [var.run]
}
