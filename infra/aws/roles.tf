locals {
  issuers = { for name, cluster in var.clusters : name => trimprefix(cluster.issuer, "https://") }

  trust = {
    for role in ["learner", "service", "reader"] : role => concat(
      [
        for name, cluster in var.clusters : {
          Effect = "Allow"
          Action = "sts:AssumeRoleWithWebIdentity"
          Principal = {
            Federated = "arn:${local.partition}:iam::${data.aws_caller_identity.this.account_id}:oidc-provider/${local.issuers[name]}"
          }
          Condition = {
            StringEquals = {
              "${local.issuers[name]}:aud" = "sts.amazonaws.com"
              "${local.issuers[name]}:sub" = "system:serviceaccount:${cluster.service_accounts[role]}"
            }
          }
        } if contains(keys(cluster.service_accounts), role)
      ],
      [
        for arn in lookup(var.principals, role, []) : {
          Effect    = "Allow"
          Action    = "sts:AssumeRole"
          Principal = { AWS = arn }
        }
      ],
    )
  }

  # A role that nobody may take is not created.
  roles = toset(concat(
    flatten([for cluster in values(var.clusters) : keys(cluster.service_accounts)]),
    [for role, arns in var.principals : role if length(arns) > 0],
  ))
}

resource "aws_iam_openid_connect_provider" "cluster" {
  for_each       = { for name, cluster in var.clusters : name => cluster if !cluster.provider_exists }
  url            = each.value.issuer
  client_id_list = ["sts.amazonaws.com"]
}

resource "aws_iam_role" "this" {
  for_each           = local.roles
  name               = "farflung-${var.run}-${each.key}"
  assume_role_policy = jsonencode({ Version = "2012-10-17", Statement = local.trust[each.key] })
  depends_on         = [aws_iam_openid_connect_provider.cluster]
}

resource "aws_iam_role_policy" "this" {
  for_each = local.roles
  name     = "run"
  role     = aws_iam_role.this[each.key].name
  policy = templatefile("${path.module}/policies/${each.key}.json", {
    partition = local.partition
    bucket    = var.bucket
    prefix    = var.run
  })
}
